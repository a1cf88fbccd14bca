#!/usr/bin/env bash
# tq_validate and the pytest suites, on the shipped CUDA and Metal kernels and launch code, emulated.
source "$(dirname "$0")/common.bash"
backends=(cuda-emulated metal-emulated)

for backend in "${backends[@]}"; do
    "$TQ_BUILD/bin/tq_validate" --backend "$backend" --quick
done
TQ_TEST_BACKENDS=${backends[*]} python -m pytest -q -k emulated \
    tests/stateless tests/cache tests/paged tests/python tests/gpu
