name: Platforms

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  wheel:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: linux-x86_64, runner: ubuntu-24.04 }
          - { name: linux-aarch64, runner: ubuntu-24.04-arm }
          - { name: macos-arm64, runner: macos-15 }
          - { name: windows-amd64, runner: windows-2025 }
    env:
      # The CPU build of torch, since the default one with its CUDA libraries nearly fills a runner's disk.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12" # later than the wheel's own, which shows that it is abi3

      - name: Build the wheel, as pyproject.toml says
        run: pipx run "cibuildwheel>=3,<4" --output-dir wheelhouse
        env:
          CIBW_ENVIRONMENT_PASS_LINUX: PIP_EXTRA_INDEX_URL
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.name }}
          path: wheelhouse/*-abi3-*.whl
          if-no-files-found: error

      - name: Install it
        run: |
          python -m pip install wheelhouse/*-abi3-*.whl
          rm -r torch_gguf # so that nothing below imports the clone
      - name: Check every kernel on every device
        run: |
          torch-gguf info --check | tee info.txt
          grep -E "^cpu +native" info.txt
      - name: The quickstart
        run: |
          python examples/quickstart.py 2>&1 | tee answer.txt
          grep -q Paris answer.txt
          if grep -q "much slower" answer.txt; then exit 1; fi

      - name: The Metal kernels' tests
        if: runner.os == 'macOS'
        run: |
          python -c "import torch; assert torch.backends.mps.is_available(), 'this runner has no GPU'"
          python -m pip install peft pytest
          python -m pytest -q tests/backends/test_gpu_{kernels,layers,proving}.py tests/hf/test_on_gpu.py
