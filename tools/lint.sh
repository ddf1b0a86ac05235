#!/usr/bin/env bash
# Checks formatting, lint and types. See --help.
set -euo pipefail
# shellcheck source=tools/_python.sh
source "$(dirname "$(readlink -f "$0")")/_python.sh"
run_tool ci.commands:lint "$@"
