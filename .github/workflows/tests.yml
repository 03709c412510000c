name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  lint-and-kernels:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint site kernels
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  cpu:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", packages: "torch==2.11.0 triton==3.6.0 pydantic==2.8.0" } # The oldest.
          - { python: "3.15", packages: "torch triton" } # The newest.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install ${{ matrix.packages }} --editable '.[dev]' --extra-index-url https://download.pytorch.org/whl/cpu
      - run: pytest --numprocesses logical --dist worksteal

  # Set the repository variable GPU_RUNNER to the label of a runner with an NVIDIA GPU. Pull requests don't
  # start this job, since they would run a stranger's code on that machine.
  gpu:
    if: vars.GPU_RUNNER != '' && github.event_name != 'pull_request'
    runs-on: ${{ vars.GPU_RUNNER }}
    strategy:
      fail-fast: false
      matrix:
        torch: ["torch==2.11.0", "torch"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: |
          python -m venv .venv
          .venv/bin/pip install ${{ matrix.torch }} --editable '.[dev]'
          .venv/bin/python -c 'import torch; assert torch.cuda.is_available()'
          .venv/bin/pytest --numprocesses 8 -m 'gpu or hopper'
          .venv/bin/pytest --numprocesses 8 tests/kernels/interpreted
          .venv/bin/attention-dispatch verify --providers auto triton fp8
