"""What a cache remembers of a sequence besides its keys and values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import turboquant_c as tq

UNKNOWN = -1  # a token that came as an embedding, or from a file that has no tokens

Tokens = np.ndarray[Any, np.dtype[np.int32]]


class History(NamedTuple):
    """It never changes, so a sequence's layers and copies share one."""

    tokens: Tokens = np.empty(0, np.int32)
    failure: str | None = None  # why the cache holds zeros in place of some keys

    def resized(self, length: int) -> History:
        lacking = length - len(self.tokens)
        if lacking > 0:
            return self.followed_by(np.full(lacking, UNKNOWN, np.int32))
        return self._replace(tokens=self.tokens[:length]) if lacking else self

    def followed_by(self, tokens: Tokens) -> History:
        return self._replace(tokens=np.concatenate([self.tokens, tokens], dtype=np.int32))


@dataclass
class Failures:
    """Of single sequences, in batches that go on without them."""

    by_row: dict[int, str] = field(default_factory=dict)  # in the model's call under way
    any_so_far: bool = False


_failures: ContextVar[Failures | None] = ContextVar("failures", default=None)


@contextmanager
def isolating() -> Iterator[Failures]:
    """Within it, a sequence that fails is marked in its history, and the batch goes on."""
    token = _failures.set(failures := Failures())
    try:
        yield failures
    finally:
        _failures.reset(token)


def attempt(work: Callable[[], Any], row: int | None = None) -> Any:
    """The result, or None after a failure that is isolated. It is marked if its `row` is given."""
    try:
        return work()
    except (ValueError, MemoryError, tq.DeviceError) as error:
        if (failures := _failures.get()) is None:
            raise
        if row is not None:
            failures.by_row.setdefault(row, str(error))
            failures.any_so_far = True
        return None


def take_failures() -> dict[int, str]:
    if (failures := _failures.get()) is None:
        return {}
    taken, failures.by_row = failures.by_row, {}
    return taken
