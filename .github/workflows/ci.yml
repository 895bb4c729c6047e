name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: make lint
      - run: make test
      - run: make wheel

  gpu:
    # No pull request runs here: a fork's code must not reach a self-hosted machine.
    if: github.event_name != 'pull_request' && vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    env:
      SERCORE_CACHE: ${{ github.workspace }}/runs/cache
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: make gpu
      - name: Run every notebook on the GPU
        run: .venv/bin/sercore run --corpus ravdess --profile standard --out runs/gpu -p device cuda
      - run: .venv/bin/sercore report runs/gpu
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: gpu-results
          # Executed notebooks hold the corpus's audio, which its licence may not let you pass on.
          path: |
            runs/gpu-*/record.json
            runs/gpu/figures
            runs/gpu/records
            runs/gpu/report.html
