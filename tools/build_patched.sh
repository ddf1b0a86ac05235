#!/usr/bin/env bash
# Builds a torch wheel from the pinned source and patches/. See --help.
set -euo pipefail
# shellcheck source=tools/_python.sh
source "$(dirname "$(readlink -f "$0")")/_python.sh"
run_tool building.cli:main "$@"
