name: firstdiff
description: Checks an LLM inference engine beside a float64 reference, and names the first tensor that is wrong

inputs:
  args:
    description: >
      What follows `firstdiff` on a command line, such as `check --model model dump`, without --out and --json.
      With none, the action only installs firstdiff, for the job's later steps.
    default: ""
  extras:
    description: Extras of the Python package to install, such as `transformers`
    default: ""
  out:
    description: The folder for the reports
    default: firstdiff-out
  artifact:
    description: The name under which the page and the XML are uploaded; it must differ between jobs. With none, they are not.
    default: firstdiff-${{ github.job }}-${{ strategy.job-index }}

outputs:
  verdict:
    description: pass, diverged or inconclusive; empty after bad input
    value: ${{ steps.judge.outputs.verdict }}

runs:
  using: composite
  steps:
    - id: key
      shell: bash
      run: python3 "$GITHUB_ACTION_PATH/scripts/action.py" key
    - id: cache
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/firstdiff-wheel
        key: ${{ steps.key.outputs.key }}
    - if: steps.cache.outputs.cache-hit != 'true'
      shell: bash
      run: |
        "$GITHUB_ACTION_PATH/dev" wheel
        mkdir -p "$RUNNER_TEMP/firstdiff-wheel"
        mv "$GITHUB_ACTION_PATH"/dist/*.whl "$RUNNER_TEMP/firstdiff-wheel"
    # At once, since a job that finds a bug fails, and would otherwise build the wheel every time.
    - if: steps.cache.outputs.cache-hit != 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/firstdiff-wheel
        key: ${{ steps.key.outputs.key }}
    - shell: bash
      env:
        EXTRAS: ${{ inputs.extras }}
      run: |
        wheels=("$RUNNER_TEMP"/firstdiff-wheel/*.whl)
        python3 -m pip install -q "${wheels[0]}${EXTRAS:+[$EXTRAS]}"
    - id: judge
      if: inputs.args != ''
      shell: bash
      env:
        ARGS: ${{ inputs.args }}
        OUT: ${{ inputs.out }}
      run: python3 "$GITHUB_ACTION_PATH/scripts/action.py" judge
    # report.json and the traces stay behind, since they have the prompt and the paths.
    - if: ${{ !cancelled() && inputs.args != '' && inputs.artifact != '' }}
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: |
          ${{ inputs.out }}/report.html
          ${{ inputs.out }}/junit.xml
        if-no-files-found: ignore
