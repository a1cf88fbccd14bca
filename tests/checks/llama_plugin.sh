#!/usr/bin/env bash
# The plug-in in unpatched hosts: conda-forge's programs, and the newest llama-cpp-python's library.
# Long: installs llama.cpp and builds its library
source "$(dirname "$0")/common.bash"
need c++ cmake micromamba

tree=$(python tools/llama.cpp/pinned.py "$work" 0.3.38) ||
    skip "needs the pinned llama-cpp-python source"
[[ -x $work/stock/bin/llama-server ]] ||
    micromamba create -q -y -p "$work/stock" -c conda-forge 'llama.cpp=9222=cpu*' ||
    skip "needs conda-forge's llama.cpp"

cmake -C tests/llama/library_only.cmake -S "$tree" -B "$work/build"
cmake --build "$work/build" --target llama

TQ_LLAMA_PACKAGE=$tree/../.. LLAMA_CPP_LIB_PATH=$work/build/bin TQ_LLAMA_PREFIX=$work/stock \
    python -m pytest -q tests/llama
