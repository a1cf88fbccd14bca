"""Whether a release of mlx-lm that we have not tested still works as we expect."""

import functools
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np

from ._routing import UnsupportedError

TESTED = "0.32.2"

_CONFIG = {
    "model_type": "llama",
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "head_dim"), 64),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 2),
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-5,
}
# Pages of floats, sealed early, leave nothing but rounding between the two caches.
_OPTIONS = {"keys": "float32", "values": "float32", "min_tokens": 0, "hot_window": 16}
_TOLERANCE = 0.01  # of a logit, as a GPU may multiply in 11 bits
_PROMPTS = [[(7 * i * i + n) % 64 for i in range(n)] for n in (170, 3, 40)]


@functools.cache
def check_release(version: str, switch_on: Callable[..., Any]) -> None:
    if version == TESTED:
        return
    high, low = mx.random.state[0].tolist()
    changed = _what_changed(switch_on)
    mx.random.seed(high << 32 | low)  # the user's random numbers go on where they were
    if changed:
        raise UnsupportedError(f"mlx-lm {version}, where {changed}. {TESTED} is tested")
    logging.getLogger("turboquant_c").warning(
        "turboquant: mlx-lm %s is untested, but a made-up batch gave its own cache's logits",
        version,
    )


def _what_changed(switch_on: Callable[..., Any]) -> str | None:
    subject = "building a model"
    try:
        from mlx_lm.models import llama

        mx.random.seed(0)
        model = llama.Model(llama.ModelArgs.from_dict(_CONFIG))
        model.apply(lambda weight: 2 * weight)  # so that attention is sharp
        for subject, trial in _TRIALS.items():
            expected = trial(model)
            with switch_on(model, None, None, _OPTIONS) as switch:
                switch.adopt(mlx_lm.models.cache.make_prompt_cache(model))  # it is compressed
                error = np.abs(trial(model) - expected).max()
            if not error < _TOLERANCE:
                return f"{subject} has changed: logits differ from its own cache's by {error:.2g}"
    except Exception as error:
        return f"{subject} has changed ({type(error).__name__}: {error})"
    return None


def _call(model: Any, cache: list[Any] | None = None) -> Any:
    cache = cache or mlx_lm.models.cache.make_prompt_cache(model)
    pieces = _PROMPTS[0], _PROMPTS[1], [5]
    return np.concatenate([model(mx.array([piece]), cache=cache)[0] for piece in pieces])


def _batch(model: Any) -> Any:
    from mlx_lm.generate import BatchGenerator

    def same_token(logprobs: mx.array) -> mx.array:  # a near tie cannot part the two runs
        return mx.ones(len(logprobs), mx.int32)

    generator = BatchGenerator(model, sampler=same_token, prefill_step_size=128)
    found: dict[int, list[mx.array]] = {uid: [] for uid in generator.insert(_PROMPTS, [2, 4, 3])}
    while responses := generator.next_generated():
        for response in responses:
            found[response.uid].append(response.logprobs)
    generator.close()
    return np.concatenate(list(found.values()))


def _trim(model: Any) -> Any:
    cache = mlx_lm.models.cache.make_prompt_cache(model)
    _call(model, cache)
    mlx_lm.models.cache.trim_prompt_cache(cache, 60)
    return _call(model, cache)


def _save(model: Any) -> Any:
    cache = mlx_lm.models.cache.make_prompt_cache(model)
    _call(model, cache)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "prompt.safetensors"))
        mlx_lm.models.cache.save_prompt_cache(path, cache)
        return _call(model, mlx_lm.models.cache.load_prompt_cache(path))


_TRIALS = {
    "a model's use of its cache": _call,
    "BatchGenerator": _batch,
    "trim_prompt_cache": _trim,
    "the prompt cache's file": _save,
}
