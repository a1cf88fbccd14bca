"""Strided arrays give what their contiguous copies give, and nothing around an output changes."""

import numpy as np
import pytest
from stateless_inputs import BLOCK_FORMATS, gaussian, qkv, stored

import turboquant_c as tq
from oracle import assert_same_bits


def fused(x):
    """The middle third of a fused QKV array."""
    return np.concatenate([x, x, x], axis=-1)[..., x.shape[-1] : 2 * x.shape[-1]]


def unaligned(x):
    buffer = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    buffer[...] = x
    return buffer


# Each gives the same values, [heads, tokens, dim], in other memory.
LAYOUTS = {
    "fused": fused,
    "token-major": lambda x: np.ascontiguousarray(x.swapaxes(0, 1)).swapaxes(0, 1),
    "negative strides": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "spare capacity": lambda x: np.concatenate([x, x], axis=1)[:, : x.shape[1]],
    "every other value": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "unaligned": unaligned,
}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def laid_out(x, layout):
    if isinstance(x, tq.Quantized):
        return tq.Quantized.from_blocks(layout(x.blocks), x.format, x.dim)
    return layout(x)


@layouts
@pytest.mark.parametrize("tokens", [9, 260])
def test_codec(backend, rng, layout, tokens):
    x = gaussian(rng, 2, tokens, 40)
    qx = tq.quantize(x, backend=backend)
    assert_same_bits(tq.quantize(layout(x), backend=backend).blocks, qx.blocks)
    moved = laid_out(qx, layout)
    assert_same_bits(tq.dequantize(moved, backend=backend), tq.dequantize(qx, backend=backend))
    scores = tq.dot(x[0, :3], qx[1], backend=backend)
    assert_same_bits(tq.dot(layout(x)[0, :3], moved[1], backend=backend), scores)


@layouts
@pytest.mark.parametrize("fmt", ["tq3", "float16"])
@pytest.mark.parametrize("n", [1, 9])
def test_attention(backend, rng, layout, fmt, n):
    q, k, v = qkv(rng, n=n, tokens=70, dim=80)
    arrays = q, stored(k, fmt)[0], stored(v, fmt)[0]
    mask = gaussian(rng, 4, n, 70)
    expected = tq.attention(*arrays, mask=mask, backend=backend)
    moved = [laid_out(x, layout) for x in arrays]
    assert_same_bits(tq.attention(*moved, mask=layout(mask), backend=backend), expected)


@layouts
def test_sealing(backend, rng, layout):
    q, k, v = qkv(rng, tokens=tq.PAGE_TOKENS, dim=40)
    statistics = tq.observe_queries(q, 2, backend=backend)
    assert_same_bits(tq.observe_queries(layout(q), 2, backend=backend).sums, statistics.sums)
    assert tq.seal_page(layout(k), layout(v), backend=backend) == tq.seal_page(
        k, v, backend=backend
    )


def check_fenced(call, shape, dtype):
    """`call(out=...)` fills the middle of a larger array, and leaves the rest alone."""
    frame = np.full([n + 2 for n in shape], 77, dtype)
    middle = (slice(1, -1),) * len(shape)
    call(out=frame[middle])
    assert_same_bits(frame[middle].copy(), call(dtype=dtype))
    frame[middle] = 77
    assert (frame == 77).all()


@pytest.mark.parametrize("fmt", BLOCK_FORMATS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("dim", [1, 127, 129])
def test_outputs_stay_within_their_rows(backend, narrowest_head, rng, fmt, dtype, dim):
    dim = max(dim, narrowest_head)
    q, k, v = qkv(rng, (2, 1), 3, 5, dim)
    keys, values = stored(k, fmt)[0], stored(v, fmt)[0]
    check_fenced(lambda **out: tq.dequantize(keys, backend=backend, **out), k.shape, dtype)
    check_fenced(
        lambda **out: tq.attention(q, keys, values, backend=backend, **out), q.shape, dtype
    )


@pytest.mark.parametrize("shape", [(0, 80), (3, 0, 80), (0, 3, 80)])
def test_empty_input_gives_empty_output(backend, rng, shape):
    qx = tq.quantize(np.empty(shape, np.float32), backend=backend)
    assert (qx.shape, qx.blocks.shape, qx.nbytes) == (shape, (*shape[:-1], 52), 0)
    assert tq.dequantize(qx, backend=backend).shape == shape
    rows = gaussian(rng, 2, 80)
    assert tq.dot(rows, qx, backend=backend).shape == (2, *shape[:-1])
    scores = tq.dot(np.empty(shape), tq.quantize(rows, backend=backend), backend=backend)
    assert scores.shape == (*shape[:-1], 2)


def test_no_queries_give_no_output(backend, rng):
    result = tq.attention(*qkv(rng, n=0), return_lse=True, backend=backend)
    for out, lse in result, tq.merge([result, result], backend=backend):
        assert (out.shape, lse.shape) == ((4, 0, 128), (4, 0))
