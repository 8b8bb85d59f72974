# The chapters assert that each failure still happens. When this run turns red, torch has either broken
# sparsewise or mended a fault that a chapter describes.
name: Newest torch

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install the newest torch and let the rest follow it
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install -e ".[course,dev]"
          pip show torch
      - name: Chapters, with each section run a second time
        run: python -m pytest tests/course/run_chapters.py
        env:
          RERUN_SECTIONS: "1"
      - name: Library
        if: ${{ !cancelled() }}
        run: python -m pytest
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: newest-torch
          path: out/
