"""Our cache at the widths of a real model's automatic profile."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import turboquant_c as tq

from .attention import Problem, cache_name
from .race import Contender, Entry, tolerance

MODEL = "SmolLM3-3B"
# Its heads by the formats of their keys and values, as `turboquant-c profile` chooses them.
HEADS = Counter(
    {
        ("tq2", "tq2"): 76,
        ("tq3", "tq2"): 27,
        ("tq5", "tq3"): 19,
        ("tq4", "tq2"): 16,
        ("tq6", "tq3"): 3,
        ("tq6", "tq4"): 2,
        ("tq8", "tq4"): 1,
    }
)


def _layers(problem: Problem) -> list[tq.LayerProfile]:
    """All those heads, dealt out to layers of the problem's shape."""
    heads = [tq.HeadProfile(*pair, balance=(1.0,) * problem.dim) for pair in HEADS.elements()]
    count = len(heads) // problem.kv_heads
    return [tq.LayerProfile(tuple(heads[i::count]), value_dim=problem.dim) for i in range(count)]


def profiled_cache(problem: Problem) -> Contender:
    """A run steps every layer, since they differ."""

    def entries() -> Iterator[Entry]:
        q, k, v = problem.qkv
        old, new = slice(-problem.queries), slice(-problem.queries, None)
        tokens = q, k[:, new].copy(), v[:, new].copy()
        caches = []
        for layer in _layers(problem):
            caches.append(tq.KVCache(problem.kv_heads, problem.dim, profile=layer, threads=1))
            caches[-1].append(k[:, old], v[:, old])
        steps = [
            partial(cache.step, *tokens)
            if problem.queries == 1
            else partial(lambda whole: whole.fork().step(*tokens), cache)
            for cache in caches
        ]
        yield Entry(
            "automatic profile",
            lambda: [step() for step in steps],
            lambda outputs: max(map(problem.error_of, outputs)),
            tolerance("tq2", rounded_inputs=2),
            problem.streamed(sum(cache.nbytes for cache in caches)),
            repeats=len(caches),
        )

    return Contender(cache_name(MODEL), entries())
