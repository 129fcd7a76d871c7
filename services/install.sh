#!/bin/sh
# Installs the dependencies of the server in the current folder, over those of mcp-replicas.
# For the image and for a native stack alike; uv's own variables say into which Python.
set -eu
if [ -e requirements.txt ]; then set -- --requirement requirements.txt
elif grep -qs '^\[build-system\]' pyproject.toml; then set -- --editable .
elif [ -e pyproject.toml ]; then set -- --requirement pyproject.toml
else exit 0
fi

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
echo mcp-replicas >"$work/excluded"  # it is already there, whatever the server says about where to get it

# The dependencies in the pyproject.toml of mcp-replicas, which an image does not have. They are resolved together
# with the server's, so that what they need in turn holds too.
cat >"$work/ours" <<'END'
click>=8.2
gunicorn>=27
httptools>=0.9
httpx2>=2.18
mcp>=2.4.1,<2.5
msgspec>=0.23
opentelemetry-api>=1.28,<2
prometheus-client>=0.27
pydantic>=2.12
pyjwt[crypto]>=2.15
python-json-logger>=4
redis[hiredis]>=8.2
uvicorn>=0.58,<0.59
uvicorn-worker>=0.4,<0.5
uvloop>=0.24
END
echo 'fastmcp>=4,<4.3' >"$work/bounds"  # for a server that uses it

# On a conflict uv says "you require" of both sides, so this adds which requirements are ours.
install() {
  "${UV:-uv}" pip install --requirement "$work/ours" --constraint "$work/bounds" "$@" >"$work/output" 2>&1 && return
  cat "$work/output"
  grep -q 'No solution found' "$work/output" || return 1
  cat "$work/ours" "$work/bounds" | while read -r requirement; do
    name=${requirement%%[!a-z0-9-]*}
    if grep -qE "(^| )$name[[<>=]" "$work/output"; then echo "mcp-replicas needs $requirement"; fi
  done
  return 1
}

install --excludes "$work/excluded" "$@"
cat "$work/output"

# An override in the project's uv settings beats any requirement. This installs nothing, and fails if one did.
install --no-config --no-index --no-deps || {
  echo "An override in the server's uv settings replaced that. Remove it."
  exit 1
}
