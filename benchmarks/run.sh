#!/usr/bin/env bash
# Sets up the overlay and JAX, and runs the benchmarks. See --help.
set -euo pipefail
# shellcheck source=tools/_python.sh
source "$(dirname "$(readlink -f "$0")")/../tools/_python.sh"
run_tool ci.commands:benchmarks "$@"
