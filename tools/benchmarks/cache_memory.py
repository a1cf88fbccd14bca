"""Measures a cache's memory: against float16, at its peak, across forks, and over a long run.

    python -m tools.benchmarks.cache_memory [fill] [prefill] [forks] [leaks]

Each measurement runs in a fresh process, and the exit status is 1 if one misses its target.
"""

import argparse
import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import turboquant_c as tq

DIM = 128
TOKENS = 32_768
MIB = 2**20


class Figure(NamedTuple):
    name: str
    value: float
    target: str
    met: bool


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def gaussians(count: int, heads: int, tokens: int) -> NDArray[np.float32]:
    """Made in place: a larger temporary would raise the peak, and hide the cache's growth."""
    return np.random.default_rng(0).standard_normal((count, heads, tokens, DIM), np.float32)


def warm_up(q: NDArray[np.float32]) -> None:
    """Pages in the library's code and starts its threads, which no cache should be charged for."""
    few = q[:1, :132]
    tq.KVCache(1, DIM, hot_window=0, min_tokens=0).step(few, few, few)


def size_figures(name: str, cache: tq.KVCache, growth: int) -> list[Figure]:
    saving = cache.kv_heads * len(cache) * 2 * DIM * 2 / cache.nbytes
    peak = growth / cache.nbytes
    return [
        Figure(f"{name}: float16 / nbytes", saving, ">= 4.4", saving >= 4.4),
        Figure(f"{name}: peak growth / nbytes", peak, "<= 1.25", peak <= 1.25),
    ]


def fill() -> list[Figure]:
    q, k, v = gaussians(3, 8, TOKENS)
    warm_up(q)
    before = peak_bytes()
    cache = tq.KVCache(8, DIM)
    for start in range(0, TOKENS, 512):
        part = slice(start, start + 512)
        cache.append(k[:, part], v[:, part], q[:, part])
    return size_figures("32K tokens in appends of 512", cache, peak_bytes() - before)


def prefill() -> list[Figure]:
    q, k, v, out = gaussians(4, 8, TOKENS)
    warm_up(q)
    before = peak_bytes()
    cache = tq.KVCache(8, DIM)
    cache.step(q, k, v, out=out)
    return size_figures("32K tokens in one step", cache, peak_bytes() - before)


def forks() -> list[Figure]:
    q, k, v = gaussians(3, 8, 1501)
    warm_up(q)
    before = peak_bytes()
    prompt = tq.KVCache(8, DIM)
    prompt.append(k[:, :-1], v[:, :-1], q[:, :-1])
    copies = [prompt.fork() for _ in range(32)]
    fresh = (peak_bytes() - before) / prompt.nbytes
    for copy in copies:
        copy.step(q[:, -1:], k[:, -1:], v[:, -1:])
    stepped = (peak_bytes() - before) / prompt.nbytes
    return [
        Figure("a prompt and 32 forks: peak growth / one's nbytes", fresh, "< 4", fresh < 4),
        Figure("the same after a step each", stepped, "< 4", stepped < 4),
    ]


def leaks() -> list[Figure]:
    """Every 400 steps, a fork goes back across seals; in between, drafts are partly rejected."""
    q, k, v = gaussians(3, 1, 2)
    cache = tq.KVCache(1, DIM, hot_window=16, min_tokens=0)
    settled = 0
    for step in range(1_000_000):
        if step % 4:
            cache.step(q[:, :1], k[:, :1], v[:, :1])
        else:
            cache.step(q, k, v, draft=True)
            cache.commit(1)
        if step % 400 == 399:
            cache = cache.fork()
            cache.truncate(50)
        if step == 10_000:
            settled = peak_bytes()
    growth = (peak_bytes() - settled) / MIB
    return [Figure("1,000,000 steps with rollbacks: growth in MiB", growth, "< 1", growth < 1)]


MEASUREMENTS: dict[str, Callable[[], list[Figure]]] = {
    measure.__name__: measure for measure in (fill, prefill, forks, leaks)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(MEASUREMENTS)}; by default all")
    names = parser.parse_args().names or list(MEASUREMENTS)
    if unknown := set(names) - set(MEASUREMENTS):
        parser.error(f"unknown measurements: {', '.join(sorted(unknown))}")
    missed = False
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for figure in process.submit(MEASUREMENTS[name]).result():
                verdict = "" if figure.met else "  MISSED"
                print(f"{figure.name:<54}{figure.value:6.2f}  (target {figure.target}){verdict}")
                missed |= not figure.met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
