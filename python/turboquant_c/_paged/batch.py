"""An engine's pools and tables, as a tq_paged_args."""

from typing import Any, NamedTuple

from .._arrays.frameworks import owner_of
from .._arrays.inputs import view_of
from .._arrays.placement import Call
from .._arrays.views import Array, View
from .._native.library import struct


class PagedBatch(NamedTuple):
    """Where one layer keeps one step's requests. The arrays are used in place, never converted.

    Request r brings the rows from `starts[r]` up to `starts[r + 1]`, which end its sequence of
    `lengths[r]` tokens. Entry e of its row in a table belongs to the positions from 128 e on.
    """

    starts: Array  # int32 [requests + 1]
    lengths: Array  # int32 [requests]
    pages: Array  # uint8 [blocks, page_block_bytes or more]
    page_table: Array  # int32 [requests, entries]
    window: Array  # uint8 [blocks, window_block_bytes or more]
    window_table: Array  # int32 [requests, entries]
    scratch: Array = None  # uint8 [scratch_bytes or more]
    fault: Array = None  # int64 [1] on the GPU and zeroed, in place of the layer's own word
    resumed: Array = None  # int32 [requests]: where each computes a shared prefix again from, or 0
    faults: Array = None  # int64 [requests] and zeroed: a word for each request's bad values


def checked_view(x: Array, name: str, dtype: str, *axes: int | str) -> View:
    """An axis that is given by name may have any length."""
    view = view_of(x, name)
    layout = view.layout
    if layout.dtype != dtype:
        raise TypeError(f"{name} must hold {dtype}, not {layout.dtype}")
    if len(layout.shape) != len(axes) or any(
        n != axis for n, axis in zip(layout.shape, axes, strict=True) if isinstance(axis, int)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, axes))}], not {view.shape}")
    if not layout.is_rows:
        raise ValueError(f"{name} must be contiguous along its last axis, with rows apart")
    return view


def _written(x: Array, name: str, dtype: str, *axes: int | str) -> View:
    view = checked_view(x, name, dtype, *axes)
    if view.array is not x or not owner_of(view).is_writable(x, view):
        raise ValueError(f"{name} must be an array that can be written")
    return view


def _pool(x: Array, name: str, block_bytes: int) -> View:
    view = _written(x, name, "uint8", "blocks", "bytes")
    if view.shape[1] < block_bytes:
        raise ValueError(f"{name} must have blocks of {block_bytes} bytes, not {view.shape[1]}")
    return view


class BatchViews:
    """A PagedBatch whose types and shapes have been checked."""

    def __init__(self, batch: PagedBatch, page_block_bytes: int, window_block_bytes: int) -> None:
        if not isinstance(batch, PagedBatch):
            raise TypeError(f"batch must be a PagedBatch, not {type(batch).__name__}")
        self.lengths = checked_view(batch.lengths, "lengths", "int32", "requests")
        (requests,) = self.lengths.shape
        self.starts = checked_view(batch.starts, "starts", "int32", requests + 1)
        self.pages = _pool(batch.pages, "pages", page_block_bytes)
        self.window = _pool(batch.window, "window", window_block_bytes)
        self.page_table = checked_view(batch.page_table, "page_table", "int32", requests, "entries")
        self.window_table = checked_view(
            batch.window_table, "window_table", "int32", requests, "entries"
        )
        self.scratch = self.fault = self.resumed = self.faults = None
        if batch.resumed is not None:
            self.resumed = checked_view(batch.resumed, "resumed", "int32", requests)
        if batch.faults is not None:
            self.faults = _written(batch.faults, "faults", "int64", requests)
        if batch.scratch is not None:
            self.scratch = _written(batch.scratch, "scratch", "uint8", "bytes")
        if batch.fault is not None:
            self.fault = _written(batch.fault, "fault", "int64", 1)
            if not self.fault.layout.device:
                raise ValueError("fault must be on the GPU: calls in ordinary memory raise at once")

    def describe(self, call: Call, writes: bool) -> Any:
        """A tq_paged_args that lacks only the step's rows."""
        args = struct(
            "tq_paged_args",
            requests=self.lengths.shape[0],
            table_width=min(self.page_table.shape[1], self.window_table.shape[1]),
            starts=call.place(self.starts, "starts").pointer("int32_t"),
            lengths=call.place(self.lengths, "lengths").pointer("int32_t"),
            pages=_describe_pool(call, self.pages, self.page_table, "pages", writes),
            window=_describe_pool(call, self.window, self.window_table, "window", writes),
        )
        if self.resumed:
            args.resumed = call.place(self.resumed, "resumed").pointer("int32_t")
        if self.faults:
            args.faults = _place(call, self.faults, "faults", True).pointer("uint64_t")
        return args


def _place(call: Call, view: View, name: str, writes: bool) -> View:
    is_copied_back = writes and call.context.is_gpu and not view.layout.device
    return call.updated(view) if is_copied_back else call.place(view, name)


def _describe_pool(call: Call, pool: View, table: View, name: str, writes: bool) -> tuple[Any, ...]:
    pool = _place(call, pool, name, writes)
    table = call.place(table, f"the table of {name}")
    return (
        pool.pointer(),
        pool.shape[0],
        pool.layout.row_stride,
        table.pointer("int32_t"),
        table.layout.row_stride // table.layout.itemsize,
    )
