"""A long step through MLX's own attention, which on a GPU is tuned for that GPU.

It gives no log-sum-exp, so its parts could not be merged: it is lent all that one sequence holds in
one layer. That scratch is made of MLX's arrays, so MLX counts it in its peak and against its limit.
The new tokens see each other exactly, since they are stored last.
"""

import ml_dtypes
import mlx.core as mx
import numpy as np
from mlx_lm.models.base import create_causal_mask

import turboquant_c as tq

LEAST_TOKENS = 32  # a shorter step would not pay for expanding the pages
MOST_SCRATCH_BYTES = 1 << 30  # a longer sequence stays with our kernels
_DECODED_AT_ONCE = 8 * tq.PAGE_TOKENS


def is_wanted(lend: bool | None, count: int) -> bool:
    return count >= LEAST_TOKENS and (mx.default_device() == mx.gpu if lend is None else lend)


def step(row: tq.KVCache, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """As `row.step`, for [heads, n, dim]."""
    options, count = row.options, q.shape[1]
    window, sinks = options["sliding_window"], options["sink_logits"]
    first = max(len(row) - window + 1, 0) if window else 0
    held = len(row) - first
    # The expanded blocks, and then their concatenation.
    if 2 * (held + count) * (k.nbytes + v.nbytes) // count > MOST_SCRATCH_BYTES:
        return row.step(q, k, v, dtype=q.dtype)
    keys, values = _expanded(row, first, k, v)
    output = mx.fast.scaled_dot_product_attention(
        *(x[None] for x in (q, keys, values)),
        scale=options["scale"],
        mask=create_causal_mask(count, held, window) if window else "causal",
        sinks=mx.array(sinks, q.dtype) if sinks else None,
    )[0]
    mx.eval(output)  # so that the next sequence or layer takes the same memory
    row.append(k, v, q)
    return output


def _expanded(row: tq.KVCache, first: int, k: mx.array, v: mx.array) -> list[mx.array]:
    """The keys and the values from position `first` on, and the new ones after them."""
    name = row.options["window_dtype"]
    dtype = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    blocks: tuple[list[mx.array], ...] = [], []
    for start in range(first, len(row), _DECODED_AT_ONCE):
        count = min(_DECODED_AT_ONCE, len(row) - start)
        keys, values = (np.empty((row.kv_heads, count, x.shape[2]), dtype) for x in (k, v))
        row.decode(start, count, out=(keys, values))
        for side, block in zip(blocks, (keys, values), strict=True):
            bits = mx.array(block.view(f"u{dtype.itemsize}"))  # MLX takes no bfloat16 from numpy
            side.append(bits.view(getattr(mx, name)).astype(k.dtype))
    return [mx.concatenate([*side, new], axis=1) for side, new in zip(blocks, (k, v), strict=True)]
