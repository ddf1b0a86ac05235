#!/usr/bin/env bash
# Builds the torchvision that goes with a wheel of build_patched.sh. See --help.
set -euo pipefail
# shellcheck source=tools/_python.sh
source "$(dirname "$(readlink -f "$0")")/_python.sh"
run_tool building.torchvision:main "$@"
