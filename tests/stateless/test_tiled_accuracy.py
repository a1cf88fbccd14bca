"""The accuracy bound on tiled pages, where rounding the queries and the weights costs the most."""

import numpy as np
import pytest
from stateless_inputs import gaussian
from tiled_inputs import PAGE, WIDTHS, decoded, oracle_pages

import oracle
import turboquant_c as tq
from oracle.accuracy import FLOAT_FLOOR, HALF_FLOOR, rms
from oracle.codec import FORMATS

widths = pytest.mark.parametrize("fmt", WIDTHS)
gaps = pytest.mark.parametrize("gap", [4, 6.3, 8, 11.2])
dims = pytest.mark.parametrize("dim", [64, 128])


@pytest.fixture(scope="session")
def check(backend, gpu):
    """One side at a time too, since the other's error would loosen the bound."""

    def check(q, k, v, fmt, exact="kv", **options):
        pairs = {"k": ("float32", fmt), "v": (fmt, "float32")}
        for formats in [(fmt, fmt), *(pairs[side] for side in exact)]:
            pages = oracle_pages(k, v, *formats)
            result = tq.attention(q, segments=pages, return_lse=True, backend=backend, **options)
            oracle.assert_attention_accurate(
                result, q, (k, v), decoded(*pages), half_precision=gpu, **options
            )

    return check


def random_context(rng, dim, tokens=2 * PAGE):
    return gaussian(rng, 4, 16, dim), *gaussian(rng, 2, 1, tokens, dim)


@widths
@dims
@pytest.mark.parametrize("sharpness", [0.01, 1, 2, 4, 30])
def test_flat_and_peaked_weights(check, emulated, rng, fmt, dim, sharpness):
    if emulated and (dim, sharpness) != (64, 2):
        pytest.skip("slow on an emulator")
    q, k, v = random_context(rng, dim)
    if sharpness == 30:  # only near ties err, one row in ten or so, and the bound wants 64 of them
        q = gaussian(rng, 4, 256, dim)
    check(q * np.float32(sharpness), k, v, fmt, causal=False)


@widths
@pytest.mark.parametrize("sharpness", [1, 2, 4])
@pytest.mark.parametrize("run", [1, 64], ids=["scattered", "in runs"])
def test_clustered_values_under_peaked_weights(check, emulated, rng, fmt, sharpness, run):
    """No mean takes away what a cluster shares, so small weights that are lost lose that."""
    if emulated and sharpness != 2:
        pytest.skip("slow on an emulator")
    q, k, v = random_context(rng, 128)
    cluster = rng.integers(0, 3, 2 * PAGE) if run == 1 else np.arange(2 * PAGE) // run
    v = 0.3 * v + gaussian(rng, 4, 128)[cluster]
    check(q * np.float32(sharpness), k, v, fmt, exact="k", causal=False)


@widths
def test_values_of_very_different_norms(check, rng, fmt):
    q, k, v = random_context(rng, 64)
    check(2 * q, k, v * np.exp(3 * gaussian(rng, 1, 2 * PAGE, 1)), fmt, exact="k")


@widths
def test_keys_whose_offset_dwarfs_their_spread(check, rng, fmt):
    q, k, v = random_context(rng, 128)
    check(q, k + np.float32(100) * (np.arange(128) % 32 == 5), v, fmt, exact="v")


@pytest.mark.parametrize("fmt", ["tq3", "tq8"])
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_extreme_norms(check, rng, fmt, size):
    q, k, v = random_context(rng, 64)
    size = np.float32(size)
    check(q / size, k * size, v * size, fmt)


def heavy_token_and_light_ones(rng, gap):
    """From a gap of 6.3 on the light weights are under half an 8-bit step, and at 11.2 under half a
    16-bit one. Their values share an offset, which the heavy token lacks."""
    q, k, v = random_context(rng, 64, PAGE)
    v[:, 1:] += 4
    return 0.1 * q, k, v, np.float32(gap) * (np.arange(PAGE) == 0)


@widths
@gaps
def test_tiny_weights_beside_a_large_one_still_count(check, rng, fmt, gap):
    q, k, v, mask = heavy_token_and_light_ones(rng, gap)
    check(q, k, v, fmt, exact="k", causal=False, mask=mask)


@pytest.fixture
def check_with_levels(backend, gpu, monkeypatch):
    """For values that share what their page's mean lacks. The format's error then averages out,
    and that of the levels does not, so the bound gains exactly that. Other widths gain nothing."""

    def check(q, k, v, fmt, **options):
        pages = oracle_pages(k, v, "float32", fmt)
        actual = tq.attention(q, segments=pages, backend=backend, **options)
        sides = [decoded(*pages), (k, v)]
        if not backend.startswith(("scalar", "metal")):
            (book,) = FORMATS[fmt].codebooks
            levels = book._replace(centroids=book.levels.astype("f") * book.unit)
            monkeypatch.setitem(FORMATS, fmt, FORMATS[fmt]._replace(codebooks=[levels]))
            sides.append(decoded.__wrapped__(*pages))
        held, ideal, *levelled = (oracle.attention(q, *kv, **options).output for kv in sides)
        oracle.assert_accurate(actual, held, ideal, HALF_FLOOR if gpu else FLOAT_FLOOR, *levelled)

    return check


@pytest.mark.parametrize(("fmt", "miss"), [("tq2", 0.0008), ("tq3", 0.0097), ("tq4", 0.0027)])
def test_the_levels_miss_the_centroids_by_what_the_manual_says(rng, fmt, miss):
    (book,) = FORMATS[fmt].codebooks
    edges = (book.centroids[1:] + book.centroids[:-1]) / 2
    codes = np.searchsorted(edges, rng.standard_normal(10**5) / 128**0.5)
    misses = (book.levels * book.unit - book.centroids)[codes]
    assert rms(misses) / rms(book.centroids[codes]) == pytest.approx(miss, abs=6e-5)


@widths
@gaps
def test_tiny_weights_beside_a_value_near_zero(check, check_with_levels, gpu, rng, fmt, gap):
    """The mean lies at the heavy token, so the others keep their offset. A CPU sees that, and sums
    tq2 and tq3 with finer levels."""
    q, k, v, mask = heavy_token_and_light_ones(rng, gap)
    v[:, 0] *= 1e-4
    if gpu or fmt == "tq4":
        check_with_levels(q, k, v, fmt, causal=False, mask=mask)
    else:
        check(q, k, v, fmt, exact="k", causal=False, mask=mask)


@pytest.mark.parametrize("fmt", ["tq3", "tq4", "tq5"])
def test_flat_weights_over_one_of_two_clusters(check_with_levels, emulated, rng, fmt):
    q, k, v = random_context(rng, 64, (4 if emulated else 32) * PAGE)
    cluster = rng.choice(np.float32([-1, 1]), k.shape[1])
    v = 0.3 * v + cluster[:, None] * gaussian(rng, 64)
    check_with_levels(0.01 * q, k, v, fmt, causal=False, mask=5 * cluster)


@pytest.mark.parametrize("fmt", ["tq2", "tq3", "tq4", "tq8"])
@pytest.mark.parametrize("dim", [1, 3, 7, 8])
def test_heads_that_are_mostly_padding(check, backend, narrowest_head, rng, fmt, dim):
    q, k, v = random_context(rng, dim)
    if dim >= narrowest_head:
        check(q, k, v, fmt, causal=False)
        return
    for segments in oracle_pages(k, v, fmt, fmt), [(tq.quantize(k, fmt), v)]:
        with pytest.raises(ValueError, match=f"heads of at least 8 values, not {dim}"):
            tq.attention(q, segments=segments, backend=backend)


@widths
@pytest.mark.parametrize("sink", ["exact", "in a page"])
def test_a_dominant_sink_beside_a_long_flat_tail(backend, gpu, emulated, rng, fmt, sink):
    """The sink takes as much weight as the whole tail, whose values share an offset. One width of
    each kind of kernel gets 128K tokens."""
    is_long = sink == "exact" and fmt in ("tq3", "tq4", "tq8")
    tokens = 1024 if emulated else 128 * 1024 if is_long else 8 * 1024
    q, k, v = random_context(rng, 64, tokens + (sink == "exact"))
    q, v = np.float32(0.05) * q, v + 4
    q[..., 0], k[..., 0] = 8, 0
    k[0, 0, 0], v[0, 0] = np.log(tokens), 1e-4 * v[0, 0]
    starts = range(k.shape[1] - tokens, k.shape[1], PAGE)
    rows = [(k[:, at : at + PAGE], v[:, at : at + PAGE]) for at in starts]
    # Other tests hold these two calls to the oracle, which would take a minute here.
    pages = [tq.seal_tiled(*pair, "float32", fmt) for pair in rows]
    first = [(k[:, :1], v[:, :1])] if sink == "exact" else []
    held = decoded(*first, *map(tq.decode_tiled, pages))
    result = tq.attention(q, segments=first + pages, causal=False, return_lse=True, backend=backend)
    oracle.assert_attention_accurate(result, q, (k, v), held, half_precision=gpu, causal=False)
