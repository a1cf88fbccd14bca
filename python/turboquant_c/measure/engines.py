"""What the commands ask of the library that runs a model."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import numpy.typing as npt

import turboquant_c as tq

if TYPE_CHECKING:
    from .._profiles.finding import ProfileChoice
    from .memory import LayerShape
    from .settings import Setting
    from .tokenizer import Tokenizer

LogProbabilities = npt.NDArray[np.float32]  # the last axis is the vocabulary
Cache = Any  # the engine's own kind


class Source(Protocol):
    """A model that is not loaded yet. It can be pickled, for a run in another process."""

    @property
    def name(self) -> str: ...

    def context_limit(self) -> int | None:
        """The most positions that the model was made for, if it says."""

    def tokenizer(self) -> Tokenizer: ...

    def runner(self) -> Runner:
        """Loads the weights."""


class Runner(Protocol):
    """A loaded model, which serves one sequence at a time."""

    @property
    def dtype(self) -> str: ...

    @property
    def threads(self) -> int: ...

    def identity(self) -> str:
        """It differs if the predictions might: with the weights, the dtype, device or engine."""

    def layers(self) -> Mapping[LayerShape, int]:
        """Counts the layers that keep keys and values of their own."""

    def find_profile(self, choice: ProfileChoice) -> tq.Profile:
        """As `tq.find_profile`."""

    def new_cache(self, setting: Setting | None) -> Cache:
        """None asks for the stock cache. A setting's `profile` has been found by now."""

    def kv_caches(self, cache: Cache) -> Mapping[int, tq.KVCache]:
        """By layer. A cache that is not ours has none."""

    def kv_bytes(self, cache: Cache) -> int: ...

    def peak_device_bytes(self, cache: Cache) -> int | None: ...

    def reaching(self, tokens: int) -> AbstractContextManager[None]:
        """Within it, a model whose RoPE depends on the length acts as at this one."""

    def predict(self, cache: Cache, tokens: list[int], places: list[int]) -> list[LogProbabilities]:
        """Reads the tokens in one step. Gives what the model expects after each of those places."""

    def generate(
        self, cache: Cache, prompt: list[int], new_tokens: int, chunk: int | None, watch: Stopwatch
    ) -> list[int]:
        """Exactly so many tokens, greedily, with a `watch.lap()` as each reaches the host."""


class Stopwatch:
    def __init__(self) -> None:
        self._start = time.perf_counter()
        self.laps: list[float] = []  # seconds from the start

    def lap(self) -> None:
        self.laps.append(time.perf_counter() - self._start)


def check_context(source: Source, tokens: int) -> None:
    limit = source.context_limit()
    if limit is not None and tokens > limit:
        raise ValueError(f"a context of {tokens} tokens is beyond the {limit} of {source.name}")
