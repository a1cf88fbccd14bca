"""A release of mlx-lm that has not been tested is tried, not refused by its number."""

import re
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.models import cache as stock
from mlx_models import make

from turboquant_c import mlx
from turboquant_c.mlx import _release


@pytest.fixture(autouse=True)
def _newer(monkeypatch):
    monkeypatch.setattr(mlx_lm, "__version__", "9.0.0")
    _release.check_release.cache_clear()


def test_the_tested_release_is_the_one_that_the_check_installs():
    script = (Path(__file__).parents[1] / "checks/mlx.sh").read_text()
    assert re.search(r"mlx_lm=(\S+)", script)[1] == _release.TESTED


def test_one_that_works_is_served_with_one_line(enable, caplog):
    model = make()
    draws = []
    for _ in range(2):
        mx.random.seed(5)
        enable(model, profile=None)
        draws.append(mx.random.uniform().item())
    (line,) = caplog.messages
    assert "mlx-lm 9.0.0 is untested" in line and draws[0] == draws[1]


def trim_by_offset(cache, count):
    for layer in cache:
        layer.offset -= count


def test_what_has_changed_is_named(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stock, "trim_prompt_cache", trim_by_offset)
        with pytest.raises(mlx.UnsupportedError, match=r"9\.0\.0.*trim_prompt_cache.*offset"):
            mlx.enable(make())
    # Its own cache hears of padding by a new name, so ours would silently store it.
    monkeypatch.setattr(mlx._cache.BatchTurboQuantCache, "prepare", lambda *_, **__: None)
    with pytest.raises(mlx.UnsupportedError, match="BatchGenerator has changed: logits differ"):
        mlx.enable(make())
