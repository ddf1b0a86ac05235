name: ci

on:
  push:
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  run:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 90
    env:
      # The runner's disk has no room for torch twice.
      PIP_NO_CACHE_DIR: "1"
    steps:
      - name: Install git and Python
        run: |
          apt-get update
          apt-get install --yes ca-certificates git python3 xz-utils
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4
      - run: .ci/run
