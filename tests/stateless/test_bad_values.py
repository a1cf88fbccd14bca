"""A bad value in a row that is read is an error that names the row."""

from dataclasses import replace

import numpy as np
import pytest
from stateless_inputs import BLOCK_FORMATS, FLOAT_FORMATS, gaussian, qkv, stored

import oracle
import turboquant_c as tq
from turboquant_c._stateless.pages import place_heads

not_finite = pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
query_counts = pytest.mark.parametrize("n", [1, 20])


def spoil(x, row, bad=np.nan):
    """Spoils the last value of a row of floats, or the last block's scale in a row of blocks."""
    if not isinstance(x, tq.Quantized):
        x[row][-1] = bad
        return
    last_block = tq.row_bytes(x.format, (x.dim - 1) % 128 + 1)
    scale = x.blocks[row][-last_block:][:4]
    scale[:] = np.float32([bad]).view(np.uint8)  # for tq3_qjl, that is the residual's scale


@not_finite
@pytest.mark.parametrize("dtype", FLOAT_FORMATS)
@pytest.mark.parametrize("fmt", ["tq3", "tq8", "tq3_qjl"])
def test_quantize(backend, rng, fmt, dtype, bad):
    x = gaussian(rng, 40, 150).astype(oracle.FLOATS[dtype])
    spoil(x, 37, bad)
    with pytest.raises(ValueError, match=r"row 37 holds NaN or infinity"):
        tq.quantize(x, fmt, backend=backend)


@pytest.mark.parametrize("threads", [1, 4])
def test_the_first_bad_row_is_named(cpu_backend, rng, threads):
    x = gaussian(rng, 20_000, 64)
    x[[9_000, 15_000, 19_999], 0] = np.nan
    with pytest.raises(ValueError, match="row 9000 "):
        tq.quantize(x, backend=cpu_backend, threads=threads)


@pytest.mark.parametrize("fmt", ["tq2", "tq3", "tq4", "tq3_qjl"])
def test_a_scale_that_would_overflow(backend, rng, fmt):
    x = gaussian(rng, 5, 128)
    x[3] = 3e38
    with pytest.raises(ValueError, match=r"row 3 .*overflow"):
        tq.quantize(x, fmt, backend=backend)


@not_finite
@pytest.mark.parametrize("fmt", BLOCK_FORMATS)
def test_a_stored_scale(backend, rng, fmt, bad):
    qx = stored(gaussian(rng, 40, 150), fmt)[0]
    spoil(qx, 21, bad)
    with pytest.raises(ValueError, match=r"row 21 .*scale"):
        tq.dequantize(qx, backend=backend)
    with pytest.raises(ValueError, match=r"row 21 .*scale"):
        tq.dot(np.zeros((2, 150)), qx, backend=backend)


@not_finite
def test_a_query_of_dot(backend, rng, bad):
    queries, qx = gaussian(rng, 6, 150), stored(gaussian(rng, 9, 150), "tq3")[0]
    spoil(queries, 4, bad)
    with pytest.raises(ValueError, match="query row 4 holds NaN"):
        tq.dot(queries, qx, backend=backend)


@pytest.mark.parametrize("fmt", ["tq3", "float32"])
def test_finite_inputs_that_overflow(backend, rng, fmt):
    q, k, v = qkv(rng, n=3, tokens=9, dim=64)
    q[1, 2] *= 1e30
    keys = stored(k * np.float32(1e30), fmt)[0]
    with pytest.raises(ValueError, match=r"query row 2 of head 1 .*overflow"):
        tq.attention(q, keys, v, backend=backend)
    if fmt == "tq3":
        with pytest.raises(ValueError, match=r"query row 2 .*overflow"):
            tq.dot(q[1], keys[0], backend=backend)


@not_finite
@query_counts
@pytest.mark.parametrize("fmt", ["tq3", "tq3_qjl", "float16", "float32"])
@pytest.mark.parametrize("side", ["query", "key", "value"])
def test_attention(backend, rng, side, fmt, n, bad):
    q, k, v = qkv(rng, n=n, tokens=90, dim=80)
    arrays = {"query": q, "key": stored(k, fmt)[0], "value": stored(v, fmt)[0]}
    row = n - 1 if side == "query" else 77
    spoil(arrays[side], (1, row), bad)
    with pytest.raises(ValueError, match=f"{side} row {row} of head 1 "):
        tq.attention(*arrays.values(), backend=backend)


@pytest.mark.parametrize("fmt", ["tq3", "float16"])
@pytest.mark.parametrize("side", ["key", "value"])
def test_neither_softcap_nor_a_tiny_weight_hides_infinity(backend, rng, side, fmt):
    q, k, v = qkv(rng, n=1, tokens=90, dim=64)
    arrays = {"key": stored(k, fmt)[0], "value": stored(v, fmt)[0]}
    spoil(arrays[side], (0, 70), np.inf)
    mask = np.where(np.arange(90) == 70, np.float32(-1000), np.float32(0))
    with pytest.raises(ValueError, match=f"{side} row 70 of head 0 "):
        tq.attention(q, *arrays.values(), softcap=5.0, mask=mask, backend=backend)


def test_a_key_is_named_by_its_position_and_batch_index(backend, rng):
    q, k, v = (np.stack([x, x]) for x in qkv(rng, n=1, tokens=50, dim=64))
    k[1, 0, 44, 0] = np.nan
    segments = [(k[:, :, :30], v[:, :, :30]), (k[:, :, 30:], v[:, :, 30:])]
    with pytest.raises(ValueError, match=r"at index \[1\]: key row 44 of head 0"):
        tq.attention(q, segments=segments, backend=backend)


@query_counts
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_mask(backend, rng, n, bad):
    mask = np.zeros((4, n, 70), np.float32)
    mask[2, n - 1, 33] = bad
    with pytest.raises(ValueError, match=f"mask row {n - 1} of head 2 "):
        tq.attention(*qkv(rng, n=n, tokens=70, dim=64), mask=mask, backend=backend)


@pytest.mark.parametrize("option", ["sink_logits", "alibi_slopes", "mask_scales"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_option_of_one_head(backend, rng, option, bad):
    options = {option: [1, 1, bad, 1], "mask": np.ones(9, np.float32)}
    with pytest.raises(ValueError, match=f"head 2 .*{option}"):
        tq.attention(*qkv(rng, n=1, tokens=9, dim=64), backend=backend, **options)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("field", [0, 1], ids=["output", "lse"])
def test_a_part_to_merge(backend, rng, field, bad):
    parts = [(gaussian(rng, 6, 64), gaussian(rng, 6)) for _ in range(3)]
    parts[2][field][4] = bad
    with pytest.raises(ValueError, match="row 4 of part 2 "):
        tq.merge(parts, backend=backend)


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 2.0**120])
@pytest.mark.parametrize("side", ["key", "value"])
@pytest.mark.parametrize("max_logit_error", [0.4, None])
def test_a_page_to_seal(backend, rng, side, bad, max_logit_error):
    _, k, v = qkv(rng, tokens=tq.PAGE_TOKENS, dim=40)
    spoil(k if side == "key" else v, (1, 100), bad)
    with pytest.raises(ValueError, match=f"{side} row 100 of head 1 "):
        tq.seal_page(k, v, max_logit_error=max_logit_error, backend=backend)


def test_a_page_beyond_its_float_format(backend, rng):
    _, k, v = qkv(rng, tokens=tq.PAGE_TOKENS, dim=40)
    spoil(v, (1, 100), -125_000)
    with pytest.raises(ValueError, match="value row 100 of head 1 is too large"):
        tq.seal_page(k, v, values="float16", backend=backend)


@query_counts
@pytest.mark.parametrize("damaged", ["key_format", "value_format"])
def test_an_entry_that_sealing_never_writes(backend, rng, monkeypatch, n, damaged):
    q, k, v = qkv(rng, (4, 2), n, tq.PAGE_TOKENS, 64)
    pages = [tq.seal_page(k, v, backend=backend) for _ in range(3)]
    mask = np.arange(3 * tq.PAGE_TOKENS) // tq.PAGE_TOKENS != 1
    hole = replace(pages[1], heads=(pages[1].heads[0], tq.TiledHead(None, "tq3", "tq3")))
    expected = tq.attention(q, segments=[pages[0], hole, pages[2]], mask=mask, backend=backend)

    def place_damaged_heads(call, heads):
        entries = place_heads(call, heads)
        setattr(entries[3], damaged, 200)
        return entries

    monkeypatch.setattr("turboquant_c._stateless.segments.place_heads", place_damaged_heads)
    hidden = tq.attention(q, segments=pages, mask=mask, backend=backend)
    oracle.assert_same_bits(hidden, expected)
    mask[200] = True
    with pytest.raises(ValueError, match=r"key row 200 of head 1 is in a page .* unknown format"):
        tq.attention(q, segments=pages, mask=mask, backend=backend)


def test_a_query_to_observe(backend, rng):
    q = gaussian(rng, 4, 9, 64)
    spoil(q, (3, 7))
    with pytest.raises(ValueError, match="query row 7 of head 3 "):
        tq.observe_queries(q, 2, backend=backend)


def test_a_gpu_refuses_the_dense_rotation(backend, gpu, rng):
    if not gpu:
        pytest.skip("a CPU has the dense rotation")
    with pytest.raises(ValueError, match="dense rotation needs a CPU"):
        tq.quantize(gaussian(rng, 1, 128), rotation="dense", backend=backend)
