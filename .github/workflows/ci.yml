name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

jobs:
  test:
    name: Lints and all tests
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      # PyTorch's CUDA libraries would fill the runner's disk.
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install actionlint
        run: |
          "$CONDA/bin/conda" create --yes --quiet --prefix "$RUNNER_TEMP/actionlint" --override-channels -c conda-forge actionlint
          echo "$RUNNER_TEMP/actionlint/bin" >> "$GITHUB_PATH"
      - run: .ci/run

  wheel:
    name: Wheel for ${{ matrix.target }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: x86_64-unknown-linux-gnu, runner: ubuntu-24.04 }
          - { target: aarch64-unknown-linux-gnu, runner: ubuntu-24.04-arm }
          - { target: aarch64-apple-darwin, runner: macos-15 }
          - { target: x86_64-apple-darwin, runner: macos-15-intel }
          - { target: x86_64-pc-windows-msvc, runner: windows-2025 }
    env:
      # The tests read their own files without naming an encoding.
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # One wheel serves 3.11 and later, and the other job has tested the oldest.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          # On Linux it builds in this container, and refuses a library that needs a later glibc.
          manylinux: "2_28"
          args: --release --locked --out dist
      - name: Install it
        run: python -m pip install dist/*.whl hypothesis "onnx==1.24.*" pytest pytest-xdist safetensors scipy
      - name: Run the tests that ask nothing of the operating system
        run: >
          python -m pytest -q -n auto tests/conformance tests/jit tests/onnx/test_node_cases.py tests/onnx/test_export.py
          tests/test_autograd.py tests/test_import.py tests/test_module.py tests/test_namespace.py tests/test_optim.py
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.target }}
          path: dist/*.whl
          if-no-files-found: error

  sdist:
    name: Source distribution
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error
