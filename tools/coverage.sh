#!/usr/bin/env bash
# Regenerates docs/reference/coverage.md.
set -euo pipefail
# shellcheck source=tools/_python.sh
source "$(dirname "$(readlink -f "$0")")/_python.sh"
run_tool ci.commands:coverage "$@"
