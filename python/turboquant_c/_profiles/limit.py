"""Noticing that a profile does not fit: keys are larger than those that it was measured on."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._kv_cache.cache import KVCache

# A head's width may leave it just under the limit, so some pages pass it with the right profile.
_MANY = 0.25
_FEWEST_PAGES = 16


class LimitWatch:
    """Warns once if many pages are predicted to err beyond the limit. Keep one for a profile."""

    def __init__(self) -> None:
        self._warned, self._next_length = False, 1

    def look(self, length: int, caches: Iterable[KVCache]) -> None:
        """At the layers of a sequence of this length. It is cheap enough for every step: `caches`
        is read only when a sequence is twice as long as the last one that was looked at."""
        if self._warned or length < self._next_length:
            return
        self._next_length = 2 * length
        heads = [head for cache in caches for head in cache.report()]
        sealed = sum(sum(head.key_pages.values()) for head in heads)
        self.count(sum(head.pages_over_limit for head in heads), sealed)

    def count(self, over_limit: int, sealed: int) -> None:
        """For an engine that has its own totals of pages, each KV head's counted apart."""
        if self._warned or sealed < _FEWEST_PAGES or over_limit <= _MANY * sealed:
            return
        self._warned = True
        warnings.warn(
            f"{over_limit / sealed:.0%} of the sealed pages may err beyond the limit, so answers "
            "may suffer: these keys are larger than those that the profile was measured on. "
            "Measure one on this model, or give it more bits",
            stacklevel=2,
        )
