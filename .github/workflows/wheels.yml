name: wheels

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      # pyproject.toml says how each is built, repaired and tested.
      - name: Build the wheel from the sdist
        run: |
          python -m pip install build 'cibuildwheel==4.*' cmake ninja
          python -m build --sdist
          python -m cibuildwheel dist/*.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: wheelhouse/*.whl

      - name: Run the C suite
        if: runner.os != 'Windows'
        run: |
          cmake -B build
          cmake --build build --target tq_test
          build/bin/tq_test

  # Once the library is built, each step runs whatever became of the others.
  apple:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Build the library
        id: library
        run: |
          python -m pip install -r tests/requirements.txt
          cmake -B build -G Ninja -DTQ_METAL=ON
          cmake --build build
      # This needs no GPU, and prints every error.
      - name: Compile the Metal kernels
        run: xcrun -sdk macosx metal -std=metal3.0 -fno-fast-math build/metal/library.metal -o build/library.metallib
      - name: Validate Metal
        if: steps.library.outcome == 'success' && !cancelled()
        run: build/bin/tq_validate --backend metal
      - name: Test the Swift package
        if: steps.library.outcome == 'success' && !cancelled()
        run: bash tests/checks/swift.sh
      - name: Test MLX and mlx-lm
        if: steps.library.outcome == 'success' && !cancelled()
        run: PYTHONPATH="$PWD/python" TURBOQUANT_PREFIX="$PWD/build" bash tests/checks/mlx.sh
