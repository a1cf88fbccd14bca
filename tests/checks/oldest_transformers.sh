#!/usr/bin/env bash
# The adapter's tests, on the oldest transformers that pyproject.toml accepts.
# Long: runs the adapter's tests a second time
source "$(dirname "$0")/common.bash"

oldest=$(sed -n 's/.*"transformers>=\([0-9.]*\),.*/\1/p' pyproject.toml)
[[ -d $work/$oldest ]] ||
    python -m pip install --quiet --no-deps --target "$work/$oldest" "transformers==$oldest" ||
    skip "needs transformers $oldest from PyPI"
export PYTHONPATH=$work/$oldest:${PYTHONPATH:-}
python -c "import transformers; assert transformers.__version__.startswith('$oldest')"

# What is left out starts new processes, or spends its time in torch or in the kernels.
python -m pytest -q tests/hf --ignore tests/hf/test_real_model.py --ignore tests/hf/test_backends.py \
    --ignore=tests/hf/test_{run,rivals,samples,text,torch_prefill}.py \
    -k "not (own_peak_memory or missing_extra or old_transformers or compile_layers)"
