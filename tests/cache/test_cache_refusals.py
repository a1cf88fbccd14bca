"""A call that fails names the cause, and leaves the cache as it was."""

import numpy as np
import pytest
from cache_helpers import SMALL, make_tokens, small_cache, snapshot

import turboquant_c as tq


@pytest.mark.parametrize("draft", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("keys", np.nan, "NaN, which is not finite"),
        ("values", -np.inf, "-inf, which is not finite"),
        ("keys", -125_000, "-125000, too large.*window_dtype"),
        ("values", 65520, "65520, too large.*window_dtype"),
        ("queries", np.inf, "inf, which is not finite"),
    ],
)
def test_a_bad_value_deep_in_a_long_step(backend, rng, draft, name, value, cause):
    cache = small_cache(backend, make_tokens(rng, 290), sliding_window=250)
    untouched, before = cache.fork(), snapshot(cache)
    tokens = make_tokens(rng, 150)
    q, k, v = (x.copy() for x in tokens)
    {"queries": q, "keys": k, "values": v}[name][1, 145, 7] = value
    with pytest.raises(ValueError, match=f"{name}: head 1, row 145, channel 7 is {cause}"):
        cache.append(k, v, q, draft=draft)
    assert snapshot(cache) == before
    for each in cache, untouched:
        each.append(tokens.k, tokens.v, tokens.q)
    assert cache.to_bytes() == untouched.to_bytes()


@pytest.mark.parametrize("length", [0, 5, 299])
@pytest.mark.parametrize("bad", range(3), ids=["q", "k", "v"])
def test_a_bad_decode_step(backend, rng, length, bad):
    cache = small_cache(backend, make_tokens(rng, length))
    before, token = snapshot(cache), make_tokens(rng, 1)
    token[bad][-1, 0, -1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        cache.step(*token)
    assert snapshot(cache) == before


def test_a_logit_that_overflows(cpu_backend, rng):
    cache = small_cache(cpu_backend, make_tokens(rng, 10), window_dtype="float32")
    before, tokens = snapshot(cache), make_tokens(rng, 400)
    tokens.q[0, 399], tokens.k[0, 399] = 1e30, 1e30
    with pytest.raises(ValueError, match=r"row 109 .*overflows.*counted from row 290"):
        cache.step(*tokens)
    assert snapshot(cache) == before


@pytest.mark.parametrize(
    ("options", "taken", "refused", "cause"),
    [
        ({}, 65519, 65520, "window_dtype"),
        ({"window_dtype": "float32"}, 2.0**120 * (1 - 2.0**-24), 2.0**120, r"2\^120"),
        ({"window_dtype": "bfloat16"}, 2.0**120 * (1 - 2.0**-8), 2.0**120 * 0.999, r"2\^120"),
        ({"window_dtype": "float32", "keys": "float16"}, 65519, 65520, "pages of float16"),
        ({"window_dtype": "bfloat16", "keys": "float16"}, 65407, 65408, "pages of float16"),
    ],
)
def test_what_is_taken_can_be_sealed_later(backend, rng, options, taken, refused, cause):
    cache = small_cache(backend, **options)
    _, k, v = make_tokens(rng, 300)
    k[0, 9, 0] = refused
    with pytest.raises(ValueError, match=cause):
        cache.append(k[:, :10], v[:, :10])
    k[0, 9, 0] = taken
    cache.append(k, v)
    assert len(cache) == 300


def test_wrong_shapes(rng):
    q, k, v = make_tokens(rng, 3)
    cache = small_cache(sink_logits=[0.0] * 4)
    before = snapshot(cache)
    for arguments in (
        (q[:3], k, v),
        (q[:2], k, v),
        (q, k[:1], v),
        (q, k, v[:, :2]),
        (q, k[..., 1:], v),
    ):
        with pytest.raises(ValueError, match=r"heads|shape"):
            cache.step(*arguments)
    assert snapshot(cache) == before


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("kv_heads", 0),
        ("kv_heads", 2**40),
        ("head_dim", 4097),
        ("value_dim", 4097),
        ("hot_window", -1),
        ("min_tokens", -1),
        ("sink_tokens", 4097),
        ("sliding_window", -1),
        ("max_logit_error", -0.1),
        ("max_logit_error", np.nan),
        ("softcap", -1.0),
        ("scale", np.inf),
        ("sink_logits", [0.0] * 3),
        ("sink_logits", [0.0, np.nan]),
    ],
)
def test_bad_options_are_named(option, value):
    with pytest.raises(ValueError, match=option):
        tq.KVCache(**{**SMALL, option: value})


@pytest.mark.parametrize("threads", [1, 3])
def test_one_bad_step_leaves_the_whole_batch_as_it_was(backend, rng, threads):
    caches = [small_cache(backend, make_tokens(rng, n), threads=threads) for n in range(296, 301)]
    before = list(map(snapshot, caches))
    steps = [make_tokens(rng, 6) for _ in caches]
    steps[3].v[0, 5, 0] = np.nan
    with pytest.raises(ValueError, match=r"caches\[3\]: values: head 0, row 5"):
        tq.step_batch(caches, *zip(*steps, strict=True))
    assert list(map(snapshot, caches)) == before
