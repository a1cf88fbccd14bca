"""The keys and values that attention reads, as runs of consecutive tokens."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.inputs import block_rows, floats, require_axes, view_of
from .._arrays.placement import Call
from .._arrays.views import Array, Shape, View
from .._native.formats import BLOCK_FORMATS
from .._native.library import PAGE_TOKENS, ffi
from .codec import Quantized
from .pages import Page, place_heads

Segment = Page | tuple[Array, Array]
Rotation = tuple[str, int]


class Side(NamedTuple):
    """The keys, or the values, of a run."""

    shape: Shape  # [..., kv_heads, tokens, dim]
    rotation: Rotation | None  # None for floats


class RowRun:
    """Keys and values that are float arrays or `Quantized`."""

    is_tiled = False

    def __init__(self, k: Array, v: Array) -> None:
        self.views: list[View] = []
        self._formats: list[int | None] = []
        self.keys, self.values = self._add(k, "k"), self._add(v, "v")
        if self.keys.shape[:-1] != self.values.shape[:-1]:
            raise ValueError(
                f"k and v may differ only in their last axis, "
                f"but have shapes {self.keys.shape} and {self.values.shape}"
            )

    def _add(self, x: Array, name: str) -> Side:
        quantized = isinstance(x, Quantized)
        view = block_rows(x.blocks, name) if quantized else floats(x, name)
        require_axes(view, name, "kv_heads", "tokens", "dim")
        self.views.append(view)
        self._formats.append(BLOCK_FORMATS[x.format] if quantized else None)
        return Side(x.shape, (x.rotation, x.seed)) if quantized else Side(view.shape, None)

    def place(self, call: Call) -> None:
        self.views = [call.place(view, name) for view, name in zip(self.views, "kv", strict=True)]

    def describe(self, segment: Any, index: Shape) -> None:
        segment.keys, segment.values = (
            view.at(index).rows(format)
            for view, format in zip(self.views, self._formats, strict=True)
        )


class PageRun:
    """Pages of one shape and rotation, all full but perhaps the last."""

    def __init__(self, pages: list[Page]) -> None:
        first = pages[0]
        leading = len(first.heads), sum(page.tokens for page in pages)
        self.keys = Side((*leading, first.key_dim), (first.rotation, first.seed))
        self.values = Side((*leading, first.value_dim), (first.rotation, first.seed))
        self.views: list[View] = []
        self._heads = [head for page in pages for head in page.heads]
        self.is_tiled = all("tq3_qjl" not in (h.key_format, h.value_format) for h in self._heads)
        self._table = ffi.NULL

    def place(self, call: Call) -> None:
        entries = place_heads(call, self._heads)
        table = view_of(np.frombuffer(ffi.buffer(entries), np.uint8), "the page table")
        self._table = call.place(table, "the page table").pointer()

    def describe(self, segment: Any, index: Shape) -> None:
        segment.pages = self._table


def _continues(last: Page, page: Page) -> bool:
    def kind(page: Page) -> tuple[object, ...]:
        return len(page.heads), page.key_dim, page.value_dim, page.rotation, page.seed

    return last.tokens == PAGE_TOKENS and kind(last) == kind(page)


def _runs(segments: Iterable[Segment]) -> list[RowRun | PageRun]:
    groups: list[RowRun | list[Page]] = []
    for number, segment in enumerate(segments):
        if isinstance(segment, Page):
            if groups and isinstance(groups[-1], list) and _continues(groups[-1][-1], segment):
                groups[-1].append(segment)
            else:
                groups.append([segment])
        elif isinstance(segment, Sequence) and len(segment) == 2:
            groups.append(RowRun(*segment))
        else:
            raise TypeError(f"segment {number} must be a Page or a (k, v) pair")
    return [PageRun(group) if isinstance(group, list) else group for group in groups]


def _common(sides: list[Side], name: str) -> Side:
    """The sides of all runs as one."""
    *leading, _, dim = sides[0].shape
    for side in sides:
        if (*side.shape[:-2], side.shape[-1]) != (*leading, dim):
            raise ValueError(
                f"the {name} of segments may differ only in their tokens, "
                f"but have shapes {sides[0].shape} and {side.shape}"
            )
    rotations = {side.rotation for side in sides} - {None}
    if len(rotations) > 1:
        raise ValueError(f"the {name} of all segments must share one rotation and seed")
    tokens = sum(side.shape[-2] for side in sides)
    return Side((*leading, tokens, dim), next(iter(rotations), None))


class Segments:
    """A whole context, and the tq_segment array and the tq_tiled_segment that describe it."""

    def __init__(self, segments: Iterable[Segment]) -> None:
        self._runs = _runs(segments)
        if not self._runs:
            raise ValueError("segments must not be empty")
        self.keys = _common([run.keys for run in self._runs], "keys")
        self.values = _common([run.values for run in self._runs], "values")
        self.views = [view for run in self._runs for view in run.views]
        tiled = [run for run in self._runs if run.is_tiled]
        self._tiled = max(tiled, key=lambda run: run.keys.shape[-2], default=None)
        self.array = ffi.new("tq_segment[]", len(self._runs) - len(tiled[:1]))
        self._targets: list[Any] = []

    def place(self, call: Call, args: Any) -> None:
        """Also gives the context to these tq_attention_args."""
        args.segments, args.segment_count = self.array, len(self.array)
        others = iter(self.array)
        self._targets = [args.tiled if run is self._tiled else next(others) for run in self._runs]
        position = 0
        for run, segment in zip(self._runs, self._targets, strict=True):
            run.place(call)
            segment.position, segment.count = position, run.keys.shape[-2]
            position += segment.count

    def select(self, index: Shape) -> None:
        """Points the description at one sequence of the batch."""
        for run, segment in zip(self._runs, self._targets, strict=True):
            run.describe(segment, index)
