#!/bin/sh
# Installs the dependencies of the server in the current folder, over those of mcp-replicas.
# For the image and for a native stack alike; uv's own variables say into which Python.
set -eu
rules=$(mktemp -d)
trap 'rm -r "$rules"' EXIT
echo mcp-replicas >"$rules/excluded"  # it is already there, whatever the server says about where to get it
sed -n 's/^mcp==/mcp~=/p' "$(dirname "$0")/requirements.lock" >"$rules/constraints"

if [ -e requirements.txt ]; then set -- --requirement requirements.txt
elif grep -qs '^\[build-system\]' pyproject.toml; then set -- --editable .
elif [ -e pyproject.toml ]; then set -- --requirement pyproject.toml
else exit 0
fi
"${UV:-uv}" pip install --excludes "$rules/excluded" --constraint "$rules/constraints" "$@"
