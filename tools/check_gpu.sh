#!/usr/bin/env bash
# Builds, tests and times the overlay on a GPU, with what is installed. See --help.
set -euo pipefail
# Not through _python.sh, which would install git.
PYTHONPATH=$(dirname "$(readlink -f "$0")") exec "${PYTHON:-python3}" -P -m batchrules_tools ci.gpu:main "$@"
