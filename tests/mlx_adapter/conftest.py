import os
import sys
from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("mlx_lm") else ["test_*.py"]  # the `mlx` extra is optional
os.environ.setdefault("MLX_ENABLE_TF32", "0")  # the limits in these tests are for true float32
if sys.platform == "linux":  # where MLX would run a C++ compiler for each activation function
    os.environ.setdefault("MLX_DISABLE_COMPILE", "1")


@pytest.fixture
def enable():
    """`mlx.enable`, undone when the test ends."""
    from turboquant_c import mlx

    switches = []

    def enable(*arguments, **options):
        switches.append(mlx.enable(*arguments, **options))
        return switches[-1]

    yield enable
    for switch in switches:
        switch.disable()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A small Llama and its tokenizer, as a user would have downloaded them."""
    from mlx_models import save_model

    return str(save_model(tmp_path_factory.mktemp("llama")))
