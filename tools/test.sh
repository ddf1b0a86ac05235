#!/usr/bin/env bash
# Sets up an environment and runs the tests in it. See --help.
set -euo pipefail
# shellcheck source=tools/_python.sh
source "$(dirname "$(readlink -f "$0")")/_python.sh"
run_tool ci.commands:test "$@"
