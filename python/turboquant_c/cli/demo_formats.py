"""`demo --formats`: bytes, attention error and time of each format, on real keys and values."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import turboquant_c as tq

from .._native.context import get_context
from .demo_inputs import Floats, Inputs
from .demo_measures import SCORED_QUERIES, fastest_times, relative_error
from .demo_verdict import explain_verdicts, logit_error, verdict
from .table import print_table

CACHE_FORMATS = ("tq4", "tq3")
# Heads are repeated up to this many key values, so that a step outlasts Python's own work.
TIMED_VALUES = 2**23

Attend = Callable[[Floats], Floats]


class Stored(NamedTuple):
    attend: Attend
    nbytes: int
    decode_keys: Callable[[], Floats]


@dataclass(frozen=True)
class Result:
    storage: str
    nbytes: int
    error: float
    key_error: float  # with the values left exact
    step_seconds: float
    logit_error: float  # of the worst head, on the keys that were compressed
    verdict: str  # "yes", "borderline", "no: keys" or "no: values"


def _narrowest_float(inputs: Inputs) -> str:
    largest = max(np.abs(inputs.k).max(), np.abs(inputs.v).max())
    return "float16" if largest <= np.finfo(np.float16).max else "float32"


def _store_plain(inputs: Inputs, keys: str, values: str, **where: Any) -> Stored:
    k, v = (
        tq.quantize(x, fmt, "unbiased", **where) if fmt in tq.formats() else x.astype(fmt)
        for x, fmt in ((inputs.k, keys), (inputs.v, values))
    )
    decode = partial(tq.dequantize, k) if isinstance(k, tq.Quantized) else lambda: k
    return Stored(partial(tq.attention, k=k, v=v, **where), k.nbytes + v.nbytes, decode)


def _store_in_cache(inputs: Inputs, keys: str, values: str, **where: Any) -> Stored:
    q, k, v = inputs[:3]
    kv_heads, tokens, dim = k.shape
    options = {"value_dim": v.shape[2], "window_dtype": _narrowest_float(inputs), **where}
    cache = tq.KVCache(kv_heads, dim, keys=keys, values=values, min_tokens=0, **options)
    # The cache learns the queries' sizes. Where a position has none, the earliest given stand in.
    known_from = tokens - q.shape[1]
    early = q[:, : max(q.shape[1] - SCORED_QUERIES, 1)]
    for start in range(0, known_from, early.shape[1]):
        end = min(start + early.shape[1], known_from)
        cache.append(k[:, start:end], v[:, start:end], early[:, : end - start])
    cache.append(k[:, known_from:], v[:, known_from:], q)
    return Stored(cache.attend, cache.nbytes, lambda: cache.decode()[0])


def _repeated(inputs: Inputs) -> Inputs:
    copies = min(math.ceil(TIMED_VALUES / inputs.k.size), max(256 // len(inputs.k), 1))
    q, k, v = (np.tile(x, (copies, 1, 1)) for x in inputs[:3])
    return Inputs(q, k, v, [])


def measure(inputs: Inputs, timed: Inputs, where: dict[str, Any]) -> list[Result]:
    """The first result is that of uncompressed attention."""
    queries = inputs.q[:, -SCORED_QUERIES:]
    exact = tq.attention(queries, inputs.k, inputs.v, **where)
    unquantized = _narrowest_float(inputs)
    plain = [unquantized, *sorted(tq.formats(), key=lambda fmt: -tq.row_bytes(fmt, 128))]
    rows = [(fmt, fmt, _store_plain) for fmt in plain]
    rows += [(f"KVCache {fmt}", fmt, _store_in_cache) for fmt in CACHE_FORMATS]
    attends = [store(timed, fmt, fmt, **where).attend for _, fmt, store in rows]
    times = fastest_times([partial(attend, timed.q[:, -1:]) for attend in attends], where)

    results = []
    for (name, fmt, store), seconds in zip(rows, times, strict=True):
        stored, keys_alone = (store(inputs, fmt, values, **where) for values in (fmt, unquantized))
        error, key_error = (relative_error(x.attend(queries), exact) for x in (stored, keys_alone))
        on_logits = logit_error(queries, inputs.k, stored.decode_keys(), unquantized)
        judged = verdict(on_logits, values=fmt)
        results.append(Result(name, stored.nbytes, error, key_error, seconds, on_logits, judged))
    return results


def _print_results(inputs: Inputs, results: list[Result]) -> None:
    half_bytes = 2 * (inputs.k.size + inputs.v.size)
    rows = [
        (
            result.storage,
            f"{result.nbytes:,}",
            f"{half_bytes / result.nbytes:.2f}x",
            f"{result.error:.1%}",
            f"{result.key_error:.1%}",
            f"{result.logit_error:.2f}",
            result.verdict,
            f"{result.step_seconds * 1e3:.2f} ms",
            f"{results[0].step_seconds / result.step_seconds:.2f}x",
        )
        for result in results
    ]
    header = (
        "storage",
        "bytes",
        "vs fp16",
        "error",
        "keys alone",
        "logit error",
        "acceptable",
        "step",
        "speed-up",
    )
    print_table(header, rows, "<>>>>><>>")


def show(inputs: Inputs, where: dict[str, Any], as_json: bool) -> None:
    context = get_context(**where)
    timed = _repeated(inputs)
    results = measure(inputs, timed, where)

    if as_json:
        shapes = {role: getattr(inputs, role).shape for role in "qkv"}
        report = {"backend": str(context), "threads": context.threads, "notes": inputs.notes}
        report |= {"shapes": shapes, "timed_kv_heads": len(timed.k)}
        print(json.dumps({**report, "results": list(map(asdict, results))}, indent=2))
        return
    kv_heads, tokens, dim = inputs.k.shape
    for note in inputs.notes:
        print(note)
    print(
        f"{tokens:,} tokens, {len(inputs.q)}/{kv_heads} heads of {dim}; "
        f"back end {context}, threads: {context.threads}\n"
    )
    _print_results(inputs, results)
    scored = min(inputs.q.shape[1], SCORED_QUERIES)
    copying = " Plain rows include copying to the GPU." if context.is_gpu else ""
    print(
        f"\nError: relative RMS of the outputs of the last {scored} queries, against float32.\n"
        "Keys alone: the same with exact values. This part moves attention to the wrong tokens.\n"
        f"{explain_verdicts(inputs.random_queries)}\n"
        f"Step: to decode one token, on {len(timed.q)}/{len(timed.k)} repeated heads.{copying}\n"
        "KVCache centres, balances and guards its keys, and keeps the newest 256 to 383 tokens\n"
        "exact, so its ratio improves with the length of the context."
    )
