"""A sealed page in ordinary memory, and its entries for C."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._arrays.frameworks import NUMPY
from .._arrays.inputs import view_of
from .._arrays.placement import Call
from .._arrays.views import Array, View
from .._native.arguments import choice, integer
from .._native.formats import BLOCK_FORMATS, DEFAULT_SEED, FORMAT_NAMES, FORMATS, rotation_key
from .._native.library import PAGE_TOKENS, checked, ffi, lib

Balance = tuple[float, ...] | None
_ALIGNMENT = 16
_MARK = b"\3"  # the first version of the format without row pages, whose sizes were all even


def tiled_page_bytes(keys: str, values: str, key_dim: int, value_dim: int | None = None) -> int:
    """The bytes of one KV head's page."""
    most = lib.TQ_MAX_HEAD_DIM
    size: int = lib.tq_tiled_page_bytes(
        choice(keys, "keys", FORMATS),
        choice(values, "values", FORMATS),
        integer(key_dim, "key_dim", 1, most),
        0 if value_dim is None else integer(value_dim, "value_dim", 1, most),
    )
    return size


@dataclass(frozen=True)
class TiledHead:
    """One KV head of a page. docs/format.md lays out `data`; None hides the tokens."""

    data: bytes | None = field(repr=False)
    key_format: str
    value_format: str
    balance: Balance = field(default=None, repr=False)  # for each channel; stored as bfloat16

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes | None):
            raise TypeError(f"data must be bytes, not {type(self.data).__name__}")
        if self.balance is not None:
            object.__setattr__(self, "balance", tuple(self.balance))


@dataclass(frozen=True)
class PageHead:
    """One KV head as the guard sealed it. `data` is its page, its own balance, and a mark.

    Without the mark it is a row page of release 0.1, which a `Page` migrates.
    """

    data: bytes = field(repr=False)
    key_format: str
    value_format: str
    conditioned: bool = False  # centred, and its keys balanced unless they are exact
    logit_error: float = 0.0  # as sealing predicted it

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise TypeError(f"data must be bytes, not {type(self.data).__name__}")


Head = TiledHead | PageHead


@dataclass(frozen=True)
class Page:
    """PAGE_TOKENS sealed tokens of every KV head. Attention reads the first `tokens`."""

    heads: tuple[Head, ...]
    key_dim: int
    value_dim: int
    rotation: str = "hadamard"
    seed: int = DEFAULT_SEED
    tokens: int = PAGE_TOKENS

    def __post_init__(self) -> None:
        # C trusts a page's sizes, so they are checked here, and cannot change afterwards.
        rotation_key(self.rotation, self.seed)
        integer(self.tokens, "tokens", 1, PAGE_TOKENS)
        integer(self.value_dim, "value_dim", 1)
        heads = tuple(self._checked(index, head) for index, head in enumerate(self.heads))
        integer(len(heads), "the number of heads", 1)
        object.__setattr__(self, "heads", heads)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def nbytes(self) -> int:
        return sum(len(head.data or b"") for head in self.heads)

    def _checked(self, index: int, head: object) -> Head:
        if not isinstance(head, Head):
            raise TypeError(
                f"head {index} must be a TiledHead or PageHead, not {type(head).__name__}"
            )
        size = head_bytes(self, head)
        if isinstance(head, PageHead) and len(head.data) % 2 == 0:
            head = _migrated(head, self.key_dim, self.value_dim)
        if head.data is not None and len(head.data) != size:
            raise ValueError(f"head {index} must hold {size} bytes, not {len(head.data)}")
        balance = _balance_of(head)
        if balance is not None and len(balance) != self.key_dim:
            raise ValueError(
                f"head {index} must have a balance of {self.key_dim} factors, not {len(balance)}"
            )
        return head


TiledPage = Page


def _balance_of(head: Head) -> Balance:
    """One that the head does not hold itself."""
    return head.balance if isinstance(head, TiledHead) else None


def _entry_of(head: Head) -> dict[str, int]:
    is_balanced = isinstance(head, PageHead) and head.conditioned
    return {
        "key_format": choice(head.key_format, "keys", FORMATS),
        "value_format": choice(head.value_format, "values", FORMATS),
        "holds_balance": is_balanced and head.key_format in BLOCK_FORMATS,
    }


def head_bytes(page: Page, head: Head) -> int:
    size = tiled_page_bytes(head.key_format, head.value_format, page.key_dim, page.value_dim)
    if isinstance(head, TiledHead):
        return size
    entry = ffi.new("tq_page *", _entry_of(head))
    return int(lib.tq_page_bytes(entry, page.key_dim, page.value_dim)) + len(_MARK)


def read_head(entry: Any, memory: Any, key_dim: int, value_dim: int, conditioned: bool) -> PageHead:
    """The head that a tq_page describes, from a numpy copy of its bytes."""
    data = memory[: lib.tq_page_bytes(ffi.addressof(entry), key_dim, value_dim)].tobytes()
    formats = FORMAT_NAMES[entry.key_format], FORMAT_NAMES[entry.value_format]
    return PageHead(data + _MARK, *formats, conditioned, entry.logit_error)


def _migrated(head: PageHead, key_dim: int, value_dim: int) -> PageHead:
    entry = ffi.new("tq_page *", _entry_of(head))
    memory = view_of(np.empty(lib.tq_page_bytes(entry, key_dim, value_dim), np.uint8), "a page")
    entry.data = memory.pointer()
    checked(lib.tq_migrate_row_page, head.data, len(head.data), key_dim, value_dim, entry)
    return replace(head, data=memory.array.tobytes() + _MARK)


def _aligned(data: bytes) -> View:
    view = view_of(np.frombuffer(data, np.uint8), "a page")
    return view_of(view.array.copy(), "a page") if view.address % _ALIGNMENT else view


def bfloat16(balance: Balance) -> Array:
    with np.errstate(over="ignore"):
        return NUMPY.packed(np.array(balance, np.float32), "bfloat16")


def list_heads(call: Call, heads: Sequence[Head], memory: Sequence[View | None]) -> Any:
    """An array of tq_page. Equal balances get one pointer, so queries are prepared once."""
    balances: dict[Balance, Any] = {None: ffi.NULL}
    entries = ffi.new("tq_page[]", [_entry_of(head) for head in heads])
    for entry, head, data in zip(entries, heads, memory, strict=True):
        if (balance := _balance_of(head)) not in balances:
            factors = view_of(bfloat16(balance), "balance")
            balances[balance] = call.place(factors, "balance").pointer("uint16_t")
        entry.data, entry.balance = data.pointer() if data else ffi.NULL, balances[balance]
    return entries


def place_heads(call: Call, heads: Sequence[Head]) -> Any:
    """The entries, in ordinary memory, of pages that a call reads."""
    memory = [
        None if head.data is None else call.place(_aligned(head.data), "a page") for head in heads
    ]
    return list_heads(call, heads, memory)
