# A job for each stage of .ci/nightly: together they fit neither a runner's disk nor its six hours.
name: nightly

on:
  schedule:
    - cron: "23 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

jobs:
  wheel:
    uses: ./.github/workflows/stage.yml
    with:
      stage: wheel

  on-wheel:
    needs: wheel
    strategy:
      fail-fast: false
      matrix:
        stage: [suite, gate, upstream, schemas, benchmarks, jobs]
    uses: ./.github/workflows/stage.yml
    with:
      stage: ${{ matrix.stage }}
      on-wheel: true

  on-stock:
    strategy:
      fail-fast: false
      matrix:
        stage: [libraries, opacus, fuzz, device, drift, cuda]
    uses: ./.github/workflows/stage.yml
    with:
      stage: ${{ matrix.stage }}
