#!/bin/sh
# Installs the dependencies of the server in the current folder, over those of mcp-replicas.
# The image and a native stack both use this. uv's own environment variables say into which Python it installs.
set -eu

# From here on, "$@" tells uv where the server lists its dependencies.
if [ -e requirements.txt ]; then set -- --requirement requirements.txt
elif grep -qs '^\[build-system\]' pyproject.toml; then set -- --editable .
elif [ -e pyproject.toml ]; then set -- --requirement pyproject.toml
else exit 0
fi

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
echo mcp-replicas >"$work/excluded"  # it is installed already, so uv must not fetch it even if the server lists it

# A copy of the dependencies in the pyproject.toml of mcp-replicas, since an image does not have that file. uv resolves
# them together with the server's, so the server cannot downgrade them or anything that they need.
cat >"$work/ours" <<'END'
click>=8.2
gunicorn>=27
httptools>=0.9
httpx2>=2.18
mcp>=2.4.1,<2.5
msgspec>=0.23
opentelemetry-api>=1.28,<2
prometheus-client>=0.27
psutil>=7
pydantic>=2.12
pyjwt[crypto]>=2.15
python-json-logger>=4
redis[hiredis]>=8.2
uvicorn>=0.58,<0.59
uvicorn-worker>=0.4,<0.5
uvloop>=0.24
END
echo 'fastmcp>=4,<4.3' >"$work/bounds"  # a constraint: it applies only if the server uses FastMCP

# install ARGUMENT...: runs uv. On a conflict uv says "you require" of both sides, so this adds which side is ours.
install() {
  if "${UV:-uv}" pip install --requirement "$work/ours" --constraint "$work/bounds" "$@" >"$work/output" 2>&1; then
    return
  fi
  cat "$work/output"
  grep -q 'No solution found' "$work/output" || return 1
  cat "$work/ours" "$work/bounds" | while read -r requirement; do
    name=${requirement%%[!a-z0-9-]*}  # without extras and versions: redis[hiredis]>=8.2 gives redis
    if grep -qE "(^| )$name[[<>=]" "$work/output"; then echo "mcp-replicas needs $requirement"; fi
  done
  return 1
}

install --excludes "$work/excluded" "$@"
cat "$work/output"

# An override in the server's uv settings beats any requirement. So check ours again without those settings, and
# without an index: this installs nothing, and fails if an override has replaced one of our dependencies.
install --no-config --no-index --no-deps || {
  echo "An override in the server's uv settings replaced that. Remove it."
  exit 1
}
