# One stage of .ci/nightly, on a runner of its own.
name: stage

on:
  workflow_call:
    inputs:
      stage:
        required: true
        type: string
      on-wheel:
        description: Whether it takes the wheel that the stage `wheel` has left
        default: false
        type: boolean

permissions:
  contents: read

jobs:
  stage:
    name: ${{ inputs.stage }}
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 350
    env:
      STAGE: ${{ inputs.stage }}
      TORCH_BATCHRULES_CACHE: /cache
      # The runner's disk has no room for torch twice.
      PIP_NO_CACHE_DIR: "1"
    steps:
      - name: Install git and Python
        run: |
          apt-get update
          apt-get install --yes ca-certificates git python3 xz-utils zstd
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4

      # The build folder, with its object files and their times: Ninja compiles what has changed.
      # ccache would miss nearly every file, since they use precompiled headers.
      - name: Restore the compiler's output
        id: compiled
        if: inputs.stage == 'wheel'
        uses: actions/cache/restore@v4
        with:
          path: /cache
          key: compiled-${{ hashFiles('pin.toml') }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: compiled-${{ hashFiles('pin.toml') }}-
      - name: Take the wheel
        if: inputs.on-wheel
        uses: actions/download-artifact@v4
        with:
          name: nightly-wheel
          path: dist/wheel

      # It stops before the job does, so that a slow build is saved and the next run resumes it.
      - name: Run the stage
        timeout-minutes: 320
        run: .ci/nightly "$STAGE" ${{ inputs.on-wheel && '--wheel dist/wheel/torch-*.whl' || '' }}

      - name: Save the compiler's output
        if: always() && steps.compiled.outcome == 'success'
        uses: actions/cache/save@v4
        with:
          path: /cache
          key: ${{ steps.compiled.outputs.cache-primary-key }}
      - name: Show the summary
        if: always() && hashFiles('dist/nightly/summary.md') != ''
        run: grep -vF '| not run |' dist/nightly/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: nightly-${{ inputs.stage }}
          path: dist/nightly
          overwrite: true
