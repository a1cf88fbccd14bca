"""Attention against float64, within the documented bound, for every shape and option."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stateless_inputs import (
    BLOCK_FORMATS,
    FLOAT_FORMATS,
    gaussian,
    option_cases,
    qkv,
    seeds,
    stored,
)

import oracle
import turboquant_c as tq

ALL_FORMATS = BLOCK_FORMATS + FLOAT_FORMATS
# With blocks the bound is loose enough to hide a small mistake in an option; with floats it is not.
both_kinds = pytest.mark.parametrize(
    "formats", [("tq3", "tq3"), ("float16", "float16")], ids=["blocks", "floats"]
)
decode_and_prefill = pytest.mark.parametrize(
    ("heads", "n"), [((16, 4), 1), ((4, 2), 37)], ids=["decode", "prefill"]
)


@pytest.mark.parametrize("keys", ALL_FORMATS)
@decode_and_prefill
def test_any_pair_of_formats(check_attention, emulated, rng, keys, heads, n):
    others = [ALL_FORMATS[ALL_FORMATS.index(keys) - 3]] if emulated else ALL_FORMATS
    for values in others:
        check_attention(*qkv(rng, heads, n, tokens=70), (keys, values))


@pytest.mark.parametrize("fmt", ALL_FORMATS)
@pytest.mark.parametrize("dim", [64, 128])
def test_each_format_over_several_tiles(check_attention, emulated, rng, fmt, dim):
    check_attention(*qkv(rng, (32, 4), 1, 140 if emulated else 700, dim), (fmt, fmt))


@both_kinds
@pytest.mark.parametrize("n", [1, 2, 3, 64])
def test_query_counts(check_attention, rng, formats, n):
    check_attention(*qkv(rng, (9, 3), n, 131, 64), formats)


@both_kinds
@pytest.mark.parametrize("tokens", [1, 2, 63, 64, 65, 127, 128, 129])
def test_token_counts(check_attention, rng, formats, tokens):
    check_attention(*qkv(rng, (8, 2), 8, tokens, 64), formats, causal=False)


@both_kinds
@decode_and_prefill
@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(1, 1), (7, 9), (80, 80), (96, 96), (192, 128), (256, 256), (512, 512), (576, 512), (64, 200)],
)
def test_head_sizes(
    check_attention, narrowest_head, emulated, rng, formats, heads, n, dim, value_dim
):
    if formats[0] == "tq3":
        dim, value_dim = max(dim, narrowest_head), max(value_dim, narrowest_head)
    check_attention(*qkv(rng, heads, n, 40 if emulated else 75, dim, value_dim), formats)


def test_a_bad_block_in_a_head_that_is_too_narrow_for_levels(cpu_backend, rng):
    q, k, v = qkv(rng, (2, 1), 3, 5, 4)
    blocks = tq.quantize(k).blocks.copy()
    blocks[0, 4, :4] = 0xFF
    keys = tq.Quantized.from_blocks(blocks, "tq3", 4)
    tq.attention(q, keys, v, mask=np.arange(5) < 4, backend=cpu_backend)
    with pytest.raises(ValueError, match="key row 4 of head 0"):
        tq.attention(q, keys, v, backend=cpu_backend)


@both_kinds
def test_the_largest_head(check_attention, emulated, rng, formats):
    check_attention(*qkv(rng, (8, 1), 8, 9 if emulated else 70, 4096), formats)


@pytest.mark.parametrize("heads", [(1, 1), (8, 8), (6, 3), (5, 1), (28, 4), (64, 8), (71, 1)])
@pytest.mark.parametrize("n", [1, 5])
def test_grouped_heads(check_attention, emulated, rng, heads, n):
    check_attention(*qkv(rng, heads, n, 20 if emulated else 67, 64))


@pytest.mark.parametrize("heads", [(64, 8), (28, 4), (8, 1)])
@pytest.mark.parametrize("n", [1, 3])
def test_each_head_reads_its_own_kv_head(backend, rng, heads, n):
    q, k, v = qkv(rng, heads, n, 20, 64)
    constants = np.arange(1, heads[1] + 1, dtype=np.float32)
    v[...] = constants[:, None, None]
    values, decoded = stored(v, "tq8")
    out = tq.attention(q, stored(k, "tq3")[0], values, backend=backend)
    oracle.assert_accurate(out, *(x[:, :n].repeat(heads[0] // heads[1], 0) for x in (decoded, v)))


@both_kinds
@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(("heads", "n"), [((32, 1), 1), ((2, 1), 70)], ids=["decode", "prefill"])
def test_a_long_context_is_split_and_merged(
    check_attention, emulated, gpu, rng, formats, threads, heads, n
):
    if gpu and threads > 1:
        pytest.skip("a GPU has no use for threads")
    q, k, v = qkv(rng, heads, n, 700 if emulated else 5000, 64)
    check_attention(q, k, v, formats, threads, sink_logits=gaussian(rng, heads[0]) + 6)


@pytest.mark.parametrize("fmt", ["tq3", "tq4", "tq8", "float16"])
@pytest.mark.parametrize("sharpness", [0.01, 4, 30])
def test_flat_and_peaked_weights(check_attention, emulated, rng, fmt, sharpness):
    q, k, v = qkv(rng, (8, 2), 16, 140 if emulated else 600, 64)
    check_attention(q * np.float32(sharpness), k, v, (fmt, fmt))


@pytest.mark.parametrize("fmt", ["tq3", "tq8"])
def test_values_of_very_different_norms(check_attention, rng, fmt):
    q, k, v = qkv(rng, (8, 2), 16, 140, 64)
    v *= np.exp(3 * gaussian(rng, 2, 140, 1))
    check_attention(2 * q, k, v, (fmt, fmt))


@pytest.mark.parametrize("fmt", ["tq3", "tq8"])
def test_one_heavy_token_does_not_drown_the_rest(check_attention, emulated, rng, fmt):
    """As with a model's first token: nearly all the weight, and a value near zero."""
    q, k, v = qkv(rng, (8, 2), 8, 140 if emulated else 1000, 64)
    v[:, 0] *= 1e-4
    mask = np.zeros(k.shape[1], np.float32)
    mask[0] = 12
    check_attention(q, k, v, (fmt, fmt), mask=mask)


@pytest.mark.parametrize("fmt", ["tq3", "tq8", "float32", "bfloat16"])
@pytest.mark.parametrize("size", [1e-30, 1e30])
@decode_and_prefill
def test_extreme_norms(check_attention, rng, fmt, size, heads, n):
    q, k, v = qkv(rng, heads, n, 70, 64)
    size = np.float32(size)
    check_attention(q / size, k * size, v * size, (fmt, fmt))


@both_kinds
@decode_and_prefill
@pytest.mark.parametrize("case", option_cases(np.random.default_rng(0), 1, 1, 1))
def test_options(check_attention, rng, formats, heads, n, case):
    q, k, v = qkv(rng, heads, n, 140, 64)
    check_attention(q, k, v, formats, **option_cases(rng, heads[0], n, 140)[case])


@both_kinds
def test_softcap_on_huge_logits(check_attention, rng, formats):
    q, k, v = qkv(rng, dim=64)
    check_attention(70 * q, k, v, formats, softcap=50.0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@decode_and_prefill
def test_half_precision_queries_and_output(backend, rng, dtype, heads, n):
    q, k, v = qkv(rng, heads, n, 70, 80)
    q, keys, values = q.astype(oracle.FLOATS[dtype]), stored(k, "tq4")[0], stored(v, "tq4")[0]
    wide = tq.attention(q.astype(np.float32), keys, values, backend=backend)
    narrow = tq.attention(q, keys, values, dtype=dtype, backend=backend)
    assert narrow.dtype == q.dtype
    half_a_step = 2.0**-11 if dtype == "float16" else 2.0**-8
    # 2^-25 is half a step among float16's subnormal numbers.
    np.testing.assert_allclose(narrow.astype(np.float32), wide, rtol=half_a_step, atol=2.0**-25)


def test_keys_and_values_under_different_rotations(backend, gpu, rng):
    q, k, v = qkv(rng, dim=192)
    keys, decoded_k = stored(k, "tq3_qjl", seed=7)
    values, decoded_v = stored(v, "tq4", rotation="hadamard" if gpu else "dense", seed=8)
    result = tq.attention(q, keys, values, backend=backend)
    oracle.assert_attention_accurate(result, q, (k, v), (decoded_k, decoded_v))


def test_batch_axes(check_attention, rng):
    q, k, v = gaussian(rng, 2, 3, 4, 3, 64), *gaussian(rng, 2, 2, 3, 2, 30, 64)
    check_attention(q, k, v, mask=rng.random((2, 1, 1, 3, 30)) < 0.7)


def test_segments_of_mixed_formats(backend, gpu, rng):
    q, k, v = qkv(rng, n=40, tokens=300, dim=96)
    cuts = [0, 4, 4, 133, 200, 201, 300]
    formats = ["float16", "tq2", "tq3", "tq8", "float32", "tq3_qjl"]
    parts = [
        (stored(k[:, start:end], fmt), stored(v[:, start:end], fmt))
        for (start, end), fmt in zip(itertools.pairwise(cuts), formats, strict=True)
    ]
    options = {"mask": rng.random((40, 300)) < 0.8, "alibi_slopes": np.full(4, 0.01, np.float32)}
    segments = [(keys[0], values[0]) for keys, values in parts]
    result = tq.attention(q, segments=segments, return_lse=True, backend=backend, **options)
    decoded = [np.concatenate([part[side][1] for part in parts], axis=1) for side in (0, 1)]
    oracle.assert_attention_accurate(result, q, (k, v), decoded, half_precision=gpu, **options)


@given(
    seed=seeds,
    group=st.sampled_from([1, 2, 3, 4, 7, 8]),
    kv_heads=st.integers(1, 3),
    n=st.integers(4, 40),
    tokens=st.integers(40, 200),
    dims=st.tuples(*2 * [st.sampled_from([48, 64, 96, 128, 160])]),
    formats=st.tuples(*2 * [st.sampled_from(ALL_FORMATS)]),
    causal=st.booleans(),
    sliding_window=st.none() | st.integers(2, 150),
    softcap=st.none() | st.floats(1, 50),
)
def test_any_combination(
    check_attention,
    seed,
    group,
    kv_heads,
    n,
    tokens,
    dims,
    formats,
    causal,
    sliding_window,
    softcap,
):
    q, k, v = qkv(np.random.default_rng(seed), (group * kv_heads, kv_heads), n, tokens, *dims)
    check_attention(q, k, v, formats, causal=causal, sliding_window=sliding_window, softcap=softcap)


@pytest.mark.parametrize("fmt", BLOCK_FORMATS)
def test_tiny_weights_beside_a_large_one_still_count(check_attention, rng, fmt):
    """Each is under half a 16-bit step of the largest, and their values share a mean."""
    q = np.ones((4, 16, 64), np.float32)
    k = np.zeros((2, 128, 64), np.float32)
    k[:, 0] = 11.2 / 8
    check_attention(q, k, 4 + gaussian(rng, 2, 128, 64), ("float32", fmt), causal=False)


def test_the_largest_softcap_caps_nothing(backend, rng):
    q, k, v = qkv(rng)
    capped = tq.attention(q, k, v, softcap=float(np.finfo(np.float32).max), backend=backend)
    np.testing.assert_array_equal(capped, tq.attention(q, k, v, backend=backend))
