name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install the CPU build of torch, which saves gigabytes
        run: |
          python -m venv .venv
          .venv/bin/pip install --no-deps -c constraints.txt torch --index-url https://download.pytorch.org/whl/cpu
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/sparsewise-kernels
            ~/.cache/sparsewise-mypy
            ~/.triton
          key: kernels-${{ hashFiles('helpers/sparsewise/backends/**/*.py', 'constraints.txt') }}
      - run: .ci/run
