#!/usr/bin/env bash
# The plug-in in the last release of ggml that has the older layout.
# Long: builds llama.cpp's library
source "$(dirname "$0")/common.bash"
need c++ cmake

tree=$(python tools/llama.cpp/pinned.py "$work" 0.3.36) ||
    skip "needs the pinned llama-cpp-python source"
cmake -C tests/llama/library_only.cmake -S "$tree" -B "$work/build"
cmake --build "$work/build" --target llama

TQ_LLAMA_PACKAGE=$tree/../.. LLAMA_CPP_LIB_PATH=$work/build/bin \
    python -m pytest -q tests/llama -k 'headers or reused or measuring or an_error or load or regen'
