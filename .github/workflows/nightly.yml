name: nightly

on:
  schedule:
    - cron: "23 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

jobs:
  nightly:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 350
    steps:
      - name: Install git and Python
        run: |
          apt-get update
          apt-get install --yes ca-certificates git python3 xz-utils
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4
      - run: .ci/nightly
      - name: Show the summary
        if: always()
        run: cat dist/nightly/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: nightly
          path: dist/nightly
