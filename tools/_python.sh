# Sourced by the commands in this folder. Defines `tools` and `run_tool MODULE:FUNCTION ARGS...`.
tools=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

run_tool() {
  local python=${PYTHON:-python3}
  if ! command -v "$python" >/dev/null || ! command -v git >/dev/null; then
    local install="apt-get update && apt-get install -y python3 git"
    if [ "$(id -u)" != 0 ]; then
      echo "error: $python and git are needed. Run: sudo sh -c '$install'" >&2
      exit 1
    fi
    DEBIAN_FRONTEND=noninteractive sh -c "$install"
  fi
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: Python 3.11 or newer is needed; set PYTHON to one." >&2
    exit 1
  fi
  PYTHONPATH=$tools exec "$python" -P -m batchrules_tools "$@"
}
