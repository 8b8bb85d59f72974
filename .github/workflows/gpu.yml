# Started by hand, on a runner of your own with the label `gpu`. Never on pull requests: they would run
# a stranger's code on that machine.
name: GPU

on:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cuda:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make setup
      - run: .venv/bin/python -m benchmarks.card
      - run: make run DEVICE=cuda SIZE=full
        if: ${{ !cancelled() }}
      - name: Show the summaries
        run: |
          for page in out/card/summary.md out/summary.md; do
            if [ -f "$page" ]; then cat "$page"; echo; fi
          done >> "$GITHUB_STEP_SUMMARY"
        if: ${{ !cancelled() }}
      - run: make bench DEVICE=cuda
        if: ${{ !cancelled() }}
      - name: Library, with the tests that need CUDA
        run: make test-code JOBS=1
        if: ${{ !cancelled() }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gpu-results
          path: out/
