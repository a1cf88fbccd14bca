"""Fits the layers' two pools into vLLM's blocks, which are all of one size.

Each block belongs to one *group*, which has a block table of its own, and keeps its blocks either
for good or until they are some way behind. A group's block holds a *share* of several layers:

    pages     | layer 0 | layer 1 | layer 2  | ... | layer 30 | layer 31 |    kept for good
    window.0  | layer 0          | layer 1          | ... | layer 5       |    kept for 261 tokens
    window.1  | layer 6          | layer 7          | ... | layer 11      |
"""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from .._native.library import PAGE_TOKENS

_MOST_GROUPS = 12  # the scheduler does some work for each, for every request and step
_TYPICAL_TOKENS = 8192  # the length of request for which the size of a block is chosen


class Kind(NamedTuple):
    pool: Literal["pages", "window", "history"]  # the last is the window of a layer with no pages
    kept_tokens: int | None  # None: for good


class Share(NamedTuple):
    """What one pool of one layer takes of a block."""

    nbytes: int
    kind: Kind


class Group(NamedTuple):
    kind: Kind
    number: int  # among the groups of that kind


class Place(NamedTuple):
    group: Group
    offset: int


class Packing(NamedTuple):
    """The same on every rank, so that all agree on the number of blocks."""

    block_bytes: int
    groups: tuple[Group, ...]

    def places(self, shares: Sequence[Share]) -> list[Place]:
        return _fit(shares, self.block_bytes)

    def request_bytes(self, tokens: int) -> float:
        """What a request of about this length holds while it decodes, on average."""
        entries = -(-tokens // PAGE_TOKENS)
        kept = (group.kind.kept_tokens or tokens for group in self.groups)
        return self.block_bytes * sum(min(entries, 1 + (n - 1) / PAGE_TOKENS) for n in kept)


def pack(ranks: Sequence[Sequence[Share]], longest_request: int) -> Packing:
    """Tries each size of block that some of a rank's shares fill exactly."""
    sizes = set()
    for shares in ranks:
        filled: Counter[Kind] = Counter()
        for share in shares:
            filled[share.kind] += share.nbytes
            sizes.add(filled[share.kind])
    largest_share = max(share.nbytes for shares in ranks for share in shares)
    tokens = min(longest_request, _TYPICAL_TOKENS)
    return min(
        (_packing_at(size, ranks) for size in sorted(sizes) if size >= largest_share),
        key=lambda x: (max(len(x.groups), _MOST_GROUPS), x.request_bytes(tokens), len(x.groups)),
    )


def _packing_at(block_bytes: int, ranks: Sequence[Sequence[Share]]) -> Packing:
    places = (place for shares in ranks for place in _fit(shares, block_bytes))
    groups = dict.fromkeys(place.group for place in places)
    # vLLM learns where requests part from the group that it asks first.
    return Packing(block_bytes, tuple(sorted(groups, key=lambda x: bool(x.kind.kept_tokens))))


def _fit(shares: Sequence[Share], block_bytes: int) -> list[Place]:
    """Puts each share into the first group that has room."""
    filled: Counter[Group] = Counter()
    places = []
    for nbytes, kind in shares:
        group = Group(kind, 0)
        while filled[group] + nbytes > block_bytes:
            group = Group(kind, group.number + 1)
        places.append(Place(group, filled[group]))
        filled[group] += nbytes
    return places
