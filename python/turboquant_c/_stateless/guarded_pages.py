"""Sealing a page with no profile and no cache: the guard chooses its balance and its width."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .._arrays.inputs import floats, packed_float32, view_of
from .._arrays.placement import begin
from .._arrays.views import Array, Shape, View
from .._native.arguments import choice, flag, integer, optional_factor, optional_limit
from .._native.context import get_rotation
from .._native.formats import DEFAULT_SEED, FORMATS
from .._native.library import PAGE_TOKENS, checked, ffi, lib, struct
from .._profiles.rope import native_rope
from .pages import Page, read_head


@dataclass(frozen=True, eq=False)
class QueryStatistics:
    """The sums of squared scaled queries, [kv_heads, dim], and how many each sum holds."""

    sums: NDArray[np.float32]
    observed: int


def _heads(x: Array, name: str, axes: str) -> View:
    view = floats(x, name)
    if len(view.shape) != 3:
        raise ValueError(f"{name} must have shape [{axes}], not {view.shape}")
    return view


def _sums(statistics: object, shape: Shape) -> View:
    if not isinstance(statistics, QueryStatistics):
        raise TypeError(f"statistics must be QueryStatistics, not {type(statistics).__name__}")
    return packed_float32(np.asarray(statistics.sums), "statistics.sums", shape)


def observe_queries(
    q: Array,
    kv_heads: int,
    statistics: QueryStatistics | None = None,
    *,
    scale: float | None = None,
    backend: str | None = None,
    threads: int | None = None,
) -> QueryStatistics:
    """New statistics: those given, and the queries q [q_heads, n, dim]. `scale` is attention's."""
    queries = _heads(q, "q", "q_heads, n, dim")
    query_heads, count, dim = queries.shape
    shape = integer(kv_heads, "kv_heads", 1, lib.TQ_MAX_HEADS), dim
    before = QueryStatistics(np.zeros(shape, np.float32), 0) if statistics is None else statistics

    call = begin(backend, threads, queries)
    sums = call.updated(view_of(_sums(before, shape).array.copy(), "statistics.sums"))
    args = struct(
        "tq_observe_args",
        query_heads=query_heads,
        kv_heads=kv_heads,
        query_count=count,
        key_dim=dim,
        queries=call.place(queries, "q").rows(),
        scale=optional_factor(scale, "scale"),
        query_sums=sums.pointer("float"),
    )
    checked(lib.tq_observe_queries, call.context.handle, args, call.launch())
    call.finish()
    return QueryStatistics(sums.array, before.observed + count * query_heads // kv_heads)


def seal_page(
    k: Array,
    v: Array,
    keys: str = "tq3",
    values: str = "tq3",
    *,
    statistics: QueryStatistics | None = None,
    condition_keys: bool = True,
    max_logit_error: float | None = 0.4,
    scale: float | None = None,
    rope: str | None = None,
    rope_dim: int | None = None,
    rope_start: int = 0,
    rotation: str = "hadamard",
    seed: int = DEFAULT_SEED,
    backend: str | None = None,
    threads: int | None = None,
) -> Page:
    """Compresses k and v, [kv_heads, PAGE_TOKENS, dim], as `KVCache` does with these options."""
    axes = f"kv_heads, {PAGE_TOKENS}, dim"
    key_rows, value_rows = _heads(k, "k", axes), _heads(v, "v", axes)
    kv_heads, _, key_dim = key_rows.shape
    if {key_rows.shape[:2], value_rows.shape[:2]} != {(kv_heads, PAGE_TOKENS)}:
        raise ValueError(
            f"k and v must have shape [{axes}], not {key_rows.shape} and {value_rows.shape}"
        )
    handle = get_rotation(rotation, seed)

    call = begin(backend, threads, key_rows, value_rows)
    args = struct(
        "tq_seal_args",
        kv_heads=kv_heads,
        key_dim=key_dim,
        value_dim=integer(value_rows.shape[2], "v's last axis", 1),
        keys=call.place(key_rows, "k").rows(),
        values=call.place(value_rows, "v").rows(),
        key_format=choice(keys, "keys", FORMATS),
        value_format=choice(values, "values", FORMATS),
        rotation=handle,
        condition_keys=flag(condition_keys, "condition_keys"),
        max_logit_error=optional_limit(max_logit_error, "max_logit_error"),
        scale=optional_factor(scale, "scale"),
        rope=native_rope(rope, rope_dim, rope_start),
    )
    if statistics is not None:
        sums = _sums(statistics, (kv_heads, key_dim))
        args.query_sums = call.place(sums, "statistics.sums").pointer("float")
        args.observed = integer(statistics.observed, "statistics.observed")
    slots = call.output(None, (kv_heads, lib.tq_seal_slot_bytes(args)), "uint8")
    table = call.output(None, (kv_heads * ffi.sizeof("tq_page"),), "uint8")
    args.output, args.output_bytes = slots.pointer(), slots.layout.nbytes
    args.pages = table.pointer("tq_page")
    checked(lib.tq_seal_page, call.context.handle, args, call.launch())
    call.finish()

    entries = ffi.from_buffer("tq_page[]", table.array)
    heads = (
        read_head(entry, slot, key_dim, args.value_dim, args.condition_keys)
        for entry, slot in zip(entries, slots.array, strict=True)
    )
    return Page(tuple(heads), key_dim, args.value_dim, rotation, seed)
