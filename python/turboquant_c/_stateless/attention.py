"""Attention on blocks, floats and pages."""

from collections.abc import Iterable
from itertools import product
from typing import Any

from .._arrays.inputs import (
    MASK_TYPES,
    floats,
    mask_rows,
    packed_float32,
    require_axes,
)
from .._arrays.placement import Call, begin
from .._arrays.views import Array, Shape, View
from .._native.arguments import flag, integer, optional_count, optional_factor
from .._native.context import get_rotation
from .._native.library import checked, ffi, lib, struct
from .codec import naming
from .long_attention import attend_in_shares, count_shares
from .segments import Segment, Segments


def _context_of(k: Array, v: Array, segments: Iterable[Segment] | None) -> Segments:
    if segments is None and k is not None and v is not None:
        return Segments([(k, v)])
    if segments is not None and k is None and v is None:
        return Segments(segments)
    raise TypeError("attention takes either k and v, or segments")


def _shaped_args(queries: View, context: Segments) -> Any:
    require_axes(queries, "q", "q_heads", "n", "dim")
    *batch, query_heads, count, dim = queries.shape
    *key_batch, kv_heads, tokens, key_dim = context.keys.shape
    if (batch, dim) != (key_batch, key_dim):
        raise ValueError(
            "q and k must agree in their batch axes and their last axis, "
            f"but have shapes {queries.shape} and {context.keys.shape}"
        )
    return struct(
        "tq_attention_args",
        query_heads=query_heads,
        kv_heads=kv_heads,
        query_count=count,
        key_dim=dim,
        value_dim=integer(context.values.shape[-1], "v's last axis", 1),
        query_position=tokens - count,
    )


def _set_head_options(call: Call, args: Any, **options: Array) -> None:
    for name, values in options.items():
        if values is not None:
            view = call.place(packed_float32(values, name, (args.query_heads,)), name)
            setattr(args, name, view.pointer("float"))


def _place_mask(call: Call, mask: Array, shape: Shape) -> View | None:
    return None if mask is None else call.place(mask_rows(mask, shape), "mask").broadcast_to(shape)


def attention(
    q: Array,
    k: Array = None,
    v: Array = None,
    scale: float | None = None,
    causal: bool = True,
    mask: Array = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    sink_logits: Array = None,
    return_lse: bool = False,
    q_offset: int | None = None,
    *,
    alibi_slopes: Array = None,
    mask_scales: Array = None,
    segments: Iterable[Segment] | None = None,
    dtype: Any = "float32",
    out: Array = None,
    backend: str | None = None,
    threads: int | None = None,
) -> Any:
    """softmax(scale * q k^T) v, straight from the blocks.

    q is [..., q_heads, n, dim]. k and v are `Quantized` or floats, [..., kv_heads, tokens, dim];
    or give `segments`, consecutive (k, v) pairs, `TiledPage`s and `Page`s. The queries stand at the
    last n positions, or from `q_offset` on. `mask` broadcasts to [..., q_heads, n, tokens]: True
    attends, and a float is added to the logit. `sink_logits`, `alibi_slopes` and `mask_scales` have
    a value for each query head.

    Returns [..., q_heads, n, value_dim], with `return_lse` also the log-sum-exp [..., q_heads, n].
    """
    queries, context = floats(q, "q"), _context_of(k, v, segments)
    args = _shaped_args(queries, context)
    args.scale = optional_factor(scale, "scale")
    args.softcap = optional_factor(softcap, "softcap")
    args.causal = flag(causal, "causal")
    args.sliding_window = optional_count(sliding_window, "sliding_window")
    if q_offset is not None:
        args.query_position = integer(q_offset, "q_offset")
    rotations = [
        get_rotation(*side.rotation) if side.rotation else ffi.NULL
        for side in (context.keys, context.values)
    ]
    args.key_rotation, args.value_rotation = rotations

    call = begin(backend, threads, queries, *context.views)
    queries = call.place(queries, "q")
    context.place(call, args)
    rows = queries.shape[:-1]
    masks = _place_mask(call, mask, (*rows, context.keys.shape[-2]))
    _set_head_options(
        call, args, sink_logits=sink_logits, alibi_slopes=alibi_slopes, mask_scales=mask_scales
    )
    output = call.float_output(queries, (*rows, args.value_dim), dtype, out)
    lse = call.output(queries, rows, "float32") if return_lse else None

    shares = count_shares(call, args, context.keys.shape[-2])
    for index in product(*map(range, rows[:-2])):
        context.select(index)
        args.queries, args.output = queries.at(index).rows(), output.at(index).rows()
        if masks:
            args.mask = masks.at(index).rows(MASK_TYPES[masks.layout.dtype])
        if lse:
            args.lse = lse.at(index).pointer("float")
        with naming(index):
            if shares:
                attend_in_shares(call, args, shares, keep=(context, rotations, output, lse))
            else:
                checked(lib.tq_attend, call.context.handle, args, call.attention_launch(args))
    call.finish()
    return (output.array, lse.array) if lse else output.array
