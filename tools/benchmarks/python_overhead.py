"""Times Python's share of a decode step: each public call, less the same call made straight to C.

The two take turns on the same memory, and the share is the median of their differences. The context
grows by a token each time, as in a real loop. A long context shows what it costs that the kernels
have pushed the interpreter out of the processor's caches.
"""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import turboquant_c as tq
from turboquant_c._arrays.inputs import view_of
from turboquant_c._native.context import get_context, get_rotation
from turboquant_c._native.formats import FORMATS
from turboquant_c._native.library import ffi, lib, struct
from turboquant_c.cli.table import print_table

QUERY_HEADS, KV_HEADS, DIM = 32, 8, 128
Pair = tuple[Callable[[], object], Callable[[], object]]  # the public call, and the bare one
Convert = Callable[[Any], Any]


def _normal(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _rows(x: Any, format: int | None = None) -> Any:
    return view_of(x, "x").rows(format)


def attention_calls(convert: Convert, tokens: int, steps: int) -> Iterator[Pair]:
    q, out = convert(_normal(QUERY_HEADS, 1, DIM)), _normal(QUERY_HEADS, 1, DIM)
    k, v = (tq.quantize(_normal(KV_HEADS, tokens + steps, DIM)) for _ in "kv")
    segment, rotation = ffi.new("tq_segment *"), get_rotation(k.rotation, k.seed)
    segment.keys, segment.values = (_rows(x.blocks, FORMATS[x.format]) for x in (k, v))
    args = struct("tq_attention_args", query_heads=QUERY_HEADS, kv_heads=KV_HEADS, key_dim=DIM)
    args.queries, args.query_count, args.output = _rows(q), 1, _rows(out)
    args.segments, args.segment_count, args.causal = segment, 1, True
    args.key_rotation = args.value_rotation = rotation
    bare = partial(lib.tq_attend, get_context(threads=1).handle, args, ffi.NULL, ffi.NULL)
    for length in range(tokens, tokens + steps):
        segment.count, args.query_position = length, length - 1
        yield partial(tq.attention, q, k[:, :length], v[:, :length], threads=1), bare


def step_calls(convert: Convert, tokens: int, steps: int, *, form: str) -> Iterator[Pair]:
    q, out = (convert(_normal(1, QUERY_HEADS, 1, DIM)) for _ in "qo")
    k, v = (convert(_normal(1, KV_HEADS, 1, DIM)) for _ in "kv")
    cache = tq.KVCache(KV_HEADS, DIM, threads=1)
    cache.append(*_normal(2, KV_HEADS, tokens, DIM))
    args = struct("tq_step_args", count=1, query_heads=QUERY_HEADS)
    args.queries, args.keys, args.values, args.output = map(_rows, (q, k, v, out))
    bare = partial(lib.tq_cache_step, cache._handle, args, ffi.NULL, ffi.NULL)
    public = {
        "new": partial(cache.step, q, k, v),
        "out": partial(cache.step, q, k, v, out=out),
        "batch": partial(tq.step_batch, [cache], q, k, v, out=out),
    }[form]
    for _ in range(steps):
        yield public, bare


def _microseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter_ns()
    call()
    return (time.perf_counter_ns() - start) / 1000


def measure(make_pairs: Callable[[int], Iterator[Pair]], steps: int) -> tuple[float, float]:
    """The medians of the bare call, and of what Python adds to it."""
    bare_times, shares = [], []
    run = 32  # steps, after which the context starts afresh, so that it stays near its length
    for _ in range(0, steps, run):
        for turn, (public, bare) in enumerate(make_pairs(run)):
            if turn == 0 and bare():
                raise RuntimeError("the bare call failed")
            order = (public, bare) if turn % 2 else (bare, public)
            times = {call: _microseconds(call) for call in order}
            bare_times.append(times[bare])
            shares.append(times[public] - times[bare])
    return statistics.median(bare_times), statistics.median(shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 4096], help="context lengths")
    parser.add_argument("--steps", type=int, default=640, help="default: %(default)s")
    arguments = parser.parse_args()

    libraries: dict[str, Convert] = {"numpy": np.asarray}
    if importlib.util.find_spec("torch"):
        libraries["torch"] = importlib.import_module("torch").from_numpy
    calls: dict[str, Callable[..., Iterator[Pair]]] = {
        "tq.attention": attention_calls,
        "cache.step": partial(step_calls, form="new"),
        "cache.step, out=": partial(step_calls, form="out"),
        "tq.step_batch, out=": partial(step_calls, form="batch"),
    }
    rows = []
    for tokens in arguments.tokens:
        for name, make_pairs in calls.items():
            for library, convert in libraries.items():
                bare, share = measure(partial(make_pairs, convert, tokens), arguments.steps)
                rows.append((name, library, str(tokens), f"{bare:.1f}", f"{share:.1f}"))
    print(f"{get_context()}, one thread, {QUERY_HEADS}/{KV_HEADS} heads of {DIM}, microseconds\n")
    print_table(("call", "arrays", "tokens", "C alone", "Python's share"), rows, "<<>>>")


if __name__ == "__main__":
    main()
