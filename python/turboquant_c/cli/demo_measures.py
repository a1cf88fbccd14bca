"""Error and time, as both of the demo's tables take them."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._native.context import get_context
from .demo_inputs import Floats

SCORED_QUERIES = 128
MOST_ROUNDS = 15
ENOUGH_SECONDS = 2.0


def relative_error(actual: Floats, exact: Floats) -> float:
    wide = exact.astype(np.float64)
    return float(np.linalg.norm(actual - wide) / (np.linalg.norm(wide) or 1))


def _clock(where: dict[str, Any]) -> Callable[[], float]:
    """The thread's own time where that is the whole and is exact. On a busy machine the wall clock
    flatters us, since the longest steps are the ones that get interrupted."""
    context = get_context(**where)
    alone = context.threads == 1 and not context.is_gpu
    return time.thread_time if alone and os.name == "posix" else time.perf_counter


def fastest_times(steps: Sequence[Callable[[], object]], where: dict[str, Any]) -> list[float]:
    """They take turns, so that a busy moment slows all alike and none keeps the CPU's caches."""
    clock = _clock(where)

    def seconds(step: Callable[[], object]) -> float:
        start = clock()
        step()
        return clock() - start

    rounds: list[list[float]] = []
    while len(rounds) < MOST_ROUNDS and sum(map(sum, rounds)) < ENOUGH_SECONDS:
        rounds.append(list(map(seconds, steps)))
    return list(map(min, zip(*rounds, strict=True)))
