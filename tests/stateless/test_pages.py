"""Sealing under the guard gives the oracle's bytes, and attention reads the pages."""

from dataclasses import replace

import numpy as np
import pytest
from stateless_inputs import BLOCK_FORMATS, FLOAT_FORMATS, gaussian, qkv, uneven
from tiled_inputs import as_oracle_page, decoded

import oracle
import turboquant_c as tq
from oracle.accuracy import SIGMAS

PAGE = tq.PAGE_TOKENS


def check_seal(backend, k, v, keys="tq3", values="tq3", statistics=None, **options):
    page = tq.seal_page(k, v, keys, values, statistics=statistics, backend=backend, **options)
    for h, head in enumerate(page.heads):
        if statistics:
            options |= {"query_sums": statistics.sums[h], "observed": statistics.observed}
        expected = oracle.seal_page(k[h], v[h], keys, values, **options)
        assert (head.key_format, head.value_format) == expected[1:3]
        assert head.logit_error == expected.logit_error
        actual = as_oracle_page(head, page.key_dim)
        np.testing.assert_array_equal(actual.balance, expected.balance)
        oracle.assert_same_bits(*(np.frombuffer(x.data, np.uint8) for x in (actual, expected)))
    return page


@pytest.mark.parametrize("dtype", FLOAT_FORMATS)
@pytest.mark.parametrize(("heads", "dim", "scale"), [((6, 2), 80, None), ((3, 3), 128, 0.37)])
def test_observing_queries(backend, rng, dtype, heads, dim, scale):
    q = gaussian(rng, heads[0], 37, dim).astype(oracle.FLOATS[dtype])
    statistics = None
    for part in np.split(q, [1, 1, 20], axis=1):
        statistics = tq.observe_queries(part, heads[1], statistics, scale=scale, backend=backend)
    expected = oracle.observe_queries(np.zeros((heads[1], dim), np.float32), q, scale)
    oracle.assert_same_bits(statistics.sums, expected)
    assert statistics.observed == 37 * heads[0] // heads[1]


def test_observing_extreme_queries(backend, rng):
    q = gaussian(rng, 2, 9, 64) * np.logspace(-42, 37, 64).astype(np.float32)
    expected = oracle.observe_queries(np.zeros((1, 64), np.float32), q)
    oracle.assert_same_bits(tq.observe_queries(q, 1, backend=backend).sums, expected)


@pytest.mark.parametrize("keys", BLOCK_FORMATS + FLOAT_FORMATS)
@pytest.mark.parametrize("condition_keys", [True, False])
def test_sealing_each_format(backend, rng, keys, condition_keys):
    every = BLOCK_FORMATS + FLOAT_FORMATS
    k, v = uneven(rng, 1, PAGE, 64), gaussian(rng, 1, PAGE, 64)
    values = every[every.index(keys) - 2]
    check_seal(backend, k, v, keys, values, condition_keys=condition_keys, max_logit_error=None)


@pytest.mark.parametrize("dtype", FLOAT_FORMATS)
@pytest.mark.parametrize(("dim", "value_dim"), [(1, 3), (81, 81), (128, 128), (192, 128)])
def test_sealing_with_statistics(backend, rng, dtype, dim, value_dim):
    k, v = (uneven(rng, 2, PAGE, d).astype(oracle.FLOATS[dtype]) for d in (dim, value_dim))
    statistics = tq.observe_queries(uneven(rng, 4, 10, dim), 2, backend=backend)
    check_seal(backend, k, v, statistics=statistics, seed=5)


@pytest.mark.parametrize("rope", ["half", "interleaved"])
def test_sealing_for_queries_that_will_turn(backend, rng, rope):
    k, v = (uneven(rng, 1, PAGE, 64) for _ in "kv")
    page = check_seal(backend, k, v, rope=rope, rope_dim=32, rope_start=8)
    assert page != tq.seal_page(k, v, backend=backend)


def test_sealing_under_the_dense_rotation(cpu_backend, rng):
    check_seal(cpu_backend, uneven(rng, 1, PAGE, 128), uneven(rng, 1, PAGE, 64), rotation="dense")


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        ("tq2", ["tq2", "tq3", "tq4", "tq6", "float16"]),
        ("tq3_qjl", ["tq3_qjl", "tq3_qjl", "tq4", "tq6", "float16"]),
        ("tq5", ["tq5", "tq5", "tq5", "tq6", "float16"]),
    ],
)
def test_the_guard_widens_each_head_as_far_as_it_needs(backend, rng, first, expected):
    k = gaussian(rng, 5, PAGE, 64) * np.float32([1, 1.8, 3.5, 12, 200])[:, None, None]
    k, v = k.astype(np.float16), gaussian(rng, 5, PAGE, 64)
    statistics = tq.QueryStatistics(np.full((5, 64), 2, np.float32), 128)  # of unit variance
    page = check_seal(backend, k, v, first, statistics=statistics)
    assert [head.key_format for head in page.heads] == expected
    assert all(head.logit_error <= 0.4 for head in page.heads)  # the default limit


AWKWARD_KEYS = {
    "zeros": lambda k: 0 * k,
    "constant": lambda k: np.full_like(k, 3.0),
    "constant, not a bfloat16": lambda k: np.full_like(k, 1.2345),
    "one live channel": lambda k: k * (np.arange(64) == 9),
    "one live token": lambda k: k * (np.arange(PAGE) == 9)[:, None],
    "subnormal": lambda k: k * np.float32(1e-38),
    "tiny": lambda k: k * np.float32(1e-30),
    "huge": lambda k: k * np.float32(1e35),
    "channels far apart": lambda k: k * np.logspace(-30, 30, 64).astype(np.float32),
}


@pytest.mark.parametrize("case", AWKWARD_KEYS)
@pytest.mark.parametrize("query_size", [0, 1, 1e20])
def test_sealing_awkward_pages(backend, rng, case, query_size):
    q, k, v = qkv(rng, (1, 1), 3, PAGE, 64)
    statistics = tq.observe_queries(q * np.float32(query_size), 1, backend=backend)
    check_seal(backend, AWKWARD_KEYS[case](k), v, statistics=statistics, max_logit_error=None)


def sealed(backend, k, v, **options):
    return [
        tq.seal_page(k[:, at : at + PAGE], v[:, at : at + PAGE], backend=backend, **options)
        for at in range(0, k.shape[1] - PAGE + 1, PAGE)
    ]


@pytest.mark.parametrize(("q_heads", "n"), [(64, 1), (4, 40)], ids=["decode", "prefill"])
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (128, 128), (150, 80)])
@pytest.mark.parametrize(
    "options", [{}, {"sliding_window": 200, "softcap": 5.0}], ids=["plain", "window"]
)
def test_attention_over_pages_and_an_exact_tail(
    backend, gpu, rng, q_heads, n, dim, value_dim, options
):
    """The guard gives each page of each head its own format."""
    q, k, v = qkv(rng, (q_heads, 2), n, 2 * PAGE + 21, dim, value_dim)
    k = 0.5 * uneven(rng, *k.shape)
    k[0, :PAGE] *= 4
    k[1, PAGE : 2 * PAGE] *= 8
    pages = sealed(backend, k, v, seed=3)
    assert len({head.key_format for page in pages for head in page.heads}) > 1
    tail = k[:, 2 * PAGE :], v[:, 2 * PAGE :]
    result = tq.attention(q, segments=[*pages, tail], return_lse=True, backend=backend, **options)
    reference = [np.concatenate(pair, axis=1) for pair in zip(decoded(*pages), tail, strict=True)]
    oracle.assert_attention_accurate(result, q, (k, v), reference, half_precision=gpu, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"keys": "tq3_qjl"},
        {"keys": "tq4", "values": "tq3_qjl"},
        {"keys": "tq3_qjl", "values": "tq3_qjl", "condition_keys": False},
        {"max_logit_error": 0, "values": "float16"},
    ],
    ids=["qjl keys", "qjl values", "unconditioned", "exact"],
)
def test_attention_over_a_partly_filled_page(backend, gpu, rng, options):
    q, k, v = qkv(rng, tokens=2 * PAGE, dim=64)
    first, second = sealed(backend, k, v, **options)
    pages = [first, replace(second, tokens=45)]
    result = tq.attention(q, segments=pages, return_lse=True, backend=backend)
    original = k[:, : PAGE + 45], v[:, : PAGE + 45]
    oracle.assert_attention_accurate(result, q, original, decoded(*pages), half_precision=gpu)


@pytest.mark.parametrize(("q_heads", "n"), [(64, 1), (4, 40)], ids=["decode", "prefill"])
@pytest.mark.parametrize(("dim", "value_dim"), [(128, 128), (150, 200)])
def test_attention_over_several_tables_of_any_layout(backend, gpu, rng, q_heads, n, dim, value_dim):
    q, k, v = qkv(rng, (q_heads, 2), n, 4 * PAGE, dim, value_dim)
    k, v = 0.5 * uneven(rng, *k.shape), v + 3 * gaussian(rng, 2, 1, value_dim)
    layouts = [("tq3", "tq4"), ("tq3_qjl", "tq3_qjl"), ("tq4", "tq3_qjl"), ("tq3_qjl", "float16")]
    pages = [
        tq.seal_page(
            *(x[:, i * PAGE : (i + 1) * PAGE] for x in (k, v)), *formats, max_logit_error=None
        )
        for i, formats in enumerate(layouts)
    ]
    pages[0], pages[2] = replace(pages[0], tokens=100), replace(pages[2], tokens=70)
    held = np.r_[:100, PAGE : 2 * PAGE + 70, 3 * PAGE : 4 * PAGE]
    result = tq.attention(q, segments=pages, return_lse=True, backend=backend)
    original = k[:, held], v[:, held]
    oracle.assert_attention_accurate(result, q, original, decoded(*pages), half_precision=gpu)


@pytest.mark.parametrize("dims", [(128, 64), (150, 200)])
def test_replacing_and_decoding_rows_of_blocks(backend, rng, dims):
    (k, v), (new_k, new_v) = ([uneven(rng, 1, n, dim) for dim in dims] for n in (PAGE, 9))
    page = check_seal(backend, k, v, "tq3_qjl", "tq3_qjl", max_logit_error=None)
    expected = oracle.seal_page(k[0], v[0], "tq3_qjl", "tq3_qjl", max_logit_error=None)
    expected = oracle.replace_tiled_rows(expected, 30, new_k[0], new_v[0])
    page = tq.replace_tiled_rows(page, 30, new_k, new_v, backend=backend)
    assert as_oracle_page(page.heads[0], dims[0]).data == expected.data
    rows = tq.decode_tiled(page, 20, 50, backend=backend)
    for actual, wanted in zip(rows, oracle.decode_tiled(expected, *dims), strict=True):
        oracle.assert_same_bits(actual[0], wanted[20:70])


def test_pages_shrug_off_key_offsets_that_ruin_plain_blocks(backend, emulated, rng):
    q, k, v = qkv(rng, (2, 1), 64, 2 * PAGE if emulated else 2048)
    q, shifted = 2 * q, k + np.float32(100) * (np.arange(128) % 32 == 5)

    def error(keys, condition_keys):
        options = {"condition_keys": condition_keys, "max_logit_error": None}
        segments = sealed(backend, keys, v, statistics=tq.observe_queries(q, 1), **options)
        out = tq.attention(q, segments=segments, causal=False, backend=backend)
        return oracle.rms(out - oracle.attention(q, keys, v, causal=False).output)

    # Centred, the two are draws of one quantity. A few keys decide a row's squared error, so that
    # scatters by its own size, and the ratio of two roots of means of 128 rows by 1 / 16.
    assert error(shifted, True) <= (1 + SIGMAS / 16) * error(k, True)
    # Plain, the keys are 18 times as long, and a logit errs by 6: worse than answering with zeros.
    assert error(shifted, False) > oracle.rms(oracle.attention(q, k, v, causal=False).output)
