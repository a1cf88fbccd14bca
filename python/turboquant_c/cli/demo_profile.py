"""The demo's first table: a real model's cache with its automatic profile."""

import json
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

import turboquant_c as tq

from .._native.context import get_context
from ..measure.rounding import in_blocks
from .demo_inputs import SAMPLE, Inputs, load_sample
from .demo_measures import SCORED_QUERIES, fastest_times, relative_error
from .table import print_table

PROFILE = SAMPLE.with_suffix(".tqp")
SAMPLE_LAYER, SAMPLE_HEAD = 20, 1
TOKENS = 32 * 1024
# Layers of float16 differ in nothing that costs time, so a few stand for all. These outgrow a CPU's
# caches, and if they did not, float16 would only gain.
FLOAT16_LAYERS = 6
Q4_0_BITS = 4.5


@dataclass(frozen=True)
class Result:
    storage: str
    nbytes: int  # of all layers, at TOKENS
    step_seconds: float | None
    error: float  # on the sample


def automatic_profile() -> tq.Profile:
    """The stored measurements, with the widths that this release chooses from them."""
    stored = tq.Profile.load(PROFILE)
    return stored.with_tolerance(stored.tolerance)


def _errors(sample: Inputs, layer: tq.LayerProfile, where: dict[str, Any]) -> list[float]:
    """Of float16, q4_0 and the cache."""
    q, k, v = sample.q[:, -SCORED_QUERIES:], sample.k, sample.v
    own = replace(layer, heads=(layer.heads[SAMPLE_HEAD],))
    cache = tq.KVCache(1, layer.head_dim, profile=own, **where)
    cache.append(k, v)
    outputs = (
        tq.attention(q, k.astype(np.float16), v.astype(np.float16), **where),
        tq.attention(q, in_blocks(k, 4), in_blocks(v, 4), **where),
        cache.attend(q),
    )
    exact = tq.attention(q, k, v, **where)
    return [relative_error(output, exact) for output in outputs]


def _filled(k: NDArray[np.float16], v: NDArray[np.float16], **options: Any) -> tq.KVCache:
    cache = tq.KVCache(len(k), k.shape[2], **options)
    cache.append(k, v)
    return cache


def measure(profile: tq.Profile, where: dict[str, Any]) -> list[Result]:
    """Size and time do not depend on the values, so the sample is repeated to fill each layer."""
    sample, layers = load_sample(), [layer for layer in profile.layers if layer]
    shape = layers[0].kv_heads, TOKENS, layers[0].head_dim
    k, v = (np.resize(x.astype(np.float16), shape) for x in (sample.k, sample.v))
    query = np.tile(sample.q[:, -1:], (len(k), 1, 1))
    caches = [_filled(k, v, profile=layer, **where) for layer in layers]
    plain = [_filled(k, v, min_tokens=TOKENS + 1, **where) for _ in range(FLOAT16_LAYERS)]
    times = fastest_times(
        [
            lambda: [cache.attend(query) for cache in islice(cycle(plain), len(layers))],
            lambda: [cache.attend(query) for cache in caches],
        ],
        where,
    )
    half_bytes = len(layers) * (k.nbytes + v.nbytes)
    errors = _errors(sample, layers[SAMPLE_LAYER], where)
    return [
        Result("float16", half_bytes, times[0], errors[0]),
        Result("llama.cpp's q4_0", int(half_bytes * Q4_0_BITS / 16), None, errors[1]),
        Result("turboquant-c", tq.batch_nbytes(caches), times[1], errors[2]),
    ]


def _row(result: Result, plain: Result) -> tuple[str, ...]:
    memory = f"{result.nbytes / 2**20:.0f} MiB", f"{plain.nbytes / result.nbytes:.1f}x"
    step = "", ""
    if result.step_seconds and plain.step_seconds:
        speed = plain.step_seconds / result.step_seconds
        step = f"{result.step_seconds * 1e3:.1f} ms", f"{speed:.1f}x"
    return result.storage, *memory, *step, f"{result.error:.1%}"


def show(where: dict[str, Any], as_json: bool) -> None:
    context, profile = get_context(**where), automatic_profile()
    if as_json:
        report = {"backend": str(context), "threads": context.threads, "tokens": TOKENS}
        results = list(map(asdict, measure(profile, where)))
        print(json.dumps({**report, "results": results}, indent=2))
        return
    print(
        f"The cache of SmolLM2-135M-Instruct at {TOKENS:,} tokens, with its automatic profile: "
        f"{profile.bits_per_value:.1f} bits a value.\n"
        f"Back end {context}, threads: {context.threads}\n",
        flush=True,
    )
    plain, *_ = found = measure(profile, where)
    header = "cache", "memory", "smaller", "step", "faster", "error"
    print_table(header, [_row(result, plain) for result in found], "<>>>>>")
    layer = profile.layers[SAMPLE_LAYER]
    assert layer
    head = layer.heads[SAMPLE_HEAD]
    print(
        f"\nStep: attention for one token in all {len(profile.layers)} layers, "
        "without the rest of the model.\n"
        "The float16 kernel is this library's too. q4_0 is simulated, so it has no time.\n"
        "Error: relative RMS of attention's output on real keys and values, 3,072 tokens of the\n"
        "head that looks furthest back. The profile spends its bits on such heads: this one gets\n"
        f"{head.keys} keys and {head.values} values. Other heads get fewer, and err more.\n\n"
        "`turboquant-c eval` scores a whole model, and `demo --formats` compares every format."
    )
