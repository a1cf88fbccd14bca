#!/usr/bin/env bash
# Which GPU modules a build chooses, and for which targets. Scripts stand in for the cards.
source "$(dirname "$0")/common.bash"
need cmake
unset CUDAARCHS CUDACXX ROCM_PATH
rm -rf "${work:?}"/* && mkdir "$work/bin"

stand_in() { printf '#!/bin/sh\n%s\n' "$2" >"$work/bin/$1" && chmod +x "$work/bin/$1"; }
stand_in nvcc 'printf "sm_%s\n" 75 80 86 89 90 100'
stand_in hipconfig true

# chooses VENDOR PATTERN OPTION...: the folder runs as a script, up to its first use of a compiler.
chooses() {
    PATH=$work/bin:$PATH cmake -DCMAKE_SYSTEM_NAME=Linux \
        -DTQ_{CUDA,HIP}=AUTO -DTQ_{CUDA,HIP}_WORKS=ON "${@:3}" \
        -P "$1/CMakeLists.txt" >"$work/log" 2>&1 || true
    grep -x -- "-- $2" "$work/log" || { cat "$work/log" && exit 1; }
}

stand_in nvidia-smi 'echo "NVIDIA-SMI has failed with driver 580.1"; exit 9'
chooses cuda 'Not building .* a card or -DTQ_CUDA=ON'
chooses cuda 'Building .* for 75-real;80-real;90a-real;90-virtual' -DTQ_CUDA=ON
chooses cuda 'Building .* for 89' -DTQ_CUDA_ARCHITECTURES=89
CUDAARCHS='80;86' chooses cuda 'Building .* for 80;86'

stand_in nvidia-smi 'printf "%s\n" 8.6 6.1 9.0 8.6 10.0 12.0'
chooses cuda 'Building .* for 86-real;90a-real;100-real;90-virtual'
chooses cuda 'Building .* for 86-real;90a-real;100-real;90-virtual' -DTQ_CUDA=ON
CUDAARCHS=80 chooses cuda 'Building .* for 80'

stand_in rocm_agent_enumerator 'echo gfx000'
chooses hip 'Not building .* a card or -DTQ_HIP=ON'
chooses hip 'Building .* for gfx90a;.*;gfx1201' -DTQ_HIP=ON
chooses hip 'Building .* for gfx942' -DTQ_HIP_ARCHITECTURES=gfx942
stand_in rocm_agent_enumerator 'printf "%s\n" gfx000 gfx1100 gfx1100'
chooses hip 'Building .* for gfx1100'
