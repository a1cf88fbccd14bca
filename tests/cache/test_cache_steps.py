"""Steps: when pages are sealed, and that the cuts between steps leave no trace."""

import itertools

import numpy as np
import pytest
from cache_file import pack_file, unpack_file
from cache_helpers import SMALL, assert_outputs, make_tokens, sealed_pages, small_cache, snapshot
from cache_model import Model

import oracle
import turboquant_c as tq
from oracle.accuracy import assert_attention_accurate, assert_float_attention


def step_in_chunks(cache, tokens, sizes):
    outputs, sizes = [], itertools.cycle(sizes)
    while len(cache) < tokens.k.shape[1]:
        outputs.append(cache.step(*tokens.cut(len(cache), len(cache) + next(sizes))))
    return np.concatenate(outputs, axis=1)


def test_defaults_seal_from_2048_tokens_on_and_keep_256_hot(rng):
    cache = tq.KVCache(kv_heads=1, head_dim=64)
    _, k, v = make_tokens(rng, 2308, kv_heads=1)
    for length, pages in [(2047, 0), (2048, 13), (2051, 13), (2052, 14), (2179, 14), (2308, 16)]:
        cache.append(k[:, len(cache) : length], v[:, len(cache) : length])
        assert sealed_pages(cache) == pages
    for decoded, original in zip(cache.decode(), (k, v), strict=True):
        exact = (decoded == original.astype(np.float16)).all(axis=(0, 2))
        assert np.flatnonzero(exact).tolist() == [*range(4), *range(2308 - 256, 2308)]


@pytest.mark.parametrize("sizes", [[440], [1], [128], [299, 1, 127, 2], [7, 64, 3]], ids=str)
def test_any_chunking_gives_the_same_bytes_and_outputs(backend, gpu, emulated, rng, sizes):
    if emulated and sizes == [1]:
        sizes = [296, 1, 1, 1, 1, 1, 125, 1, 1, 1, 11]
    tokens = make_tokens(rng, 440)
    cache, model = small_cache(backend), Model(**SMALL)
    assert_outputs(step_in_chunks(cache, tokens, sizes), model.step(*tokens), gpu)
    assert cache.to_bytes() == model.to_bytes()
    if not gpu:
        assert snapshot(cache) == snapshot(small_cache(backend, tokens))


def test_the_classic_scheme_stores_its_keys_as_plain_blocks(backend, rng):
    tokens = make_tokens(rng, 300)
    cache = small_cache(backend, tokens, keys="tq3_qjl", condition_keys=False, sink_tokens=0)
    keys, window = cache.decode()[0], tokens.k.astype(np.float16)
    blocks = oracle.quantize(window[:, :256], "tq3_qjl", "unbiased")
    np.testing.assert_array_equal(keys[:, :256], oracle.dequantize(blocks, "tq3_qjl", 64))
    np.testing.assert_array_equal(keys[:, 256:], window[:, 256:])


def test_dense_rotation(cpu_backend, rng):
    tokens, options = make_tokens(rng, 340), {**SMALL, "rotation": "dense", "seed": 7}
    cache, model = tq.KVCache(**options, backend=cpu_backend), Model(**options)
    assert_outputs(cache.step(*tokens), model.step(*tokens), gpu=False)
    assert cache.to_bytes() == model.to_bytes()


def test_sliding_window_is_right_at_every_step(backend, gpu, emulated, rng):
    tokens = make_tokens(rng, 270 if emulated else 600)
    options = {"kv_heads": 2, "head_dim": 64, "sliding_window": 128, "window_dtype": "float32"}
    output = step_in_chunks(tq.KVCache(**options, backend=backend), tokens, [200, *[1] * 400])
    assert_float_attention(output, *tokens, half_precision=gpu, sliding_window=128)


def test_sliding_window_frees_sinks_and_pages_but_counts_them(backend, rng):
    cache = small_cache(backend, sliding_window=300)
    _, k, v = make_tokens(rng, 128)
    sizes = []
    for _ in range(12):
        cache.append(k, v)
        sizes.append(cache.nbytes)
    assert (len(cache), cache.first_held) == (1536, 1156)
    assert cache.decode()[0].shape == (2, 380, 64)
    assert len(set(sizes[3:])) == 1


def test_a_block_is_freed_as_soon_as_the_last_token_cannot_see_it(rng):
    cache, tokens = small_cache(sliding_window=100), make_tokens(rng, 232)
    for length, first_held in [(103, 0), (104, 4), (231, 4), (232, 132)]:
        cache.step(*tokens.cut(len(cache), length))
        assert cache.first_held == first_held


def test_attention_options_span_sinks_pages_and_window(backend, gpu, rng):
    tokens = make_tokens(rng, 340)
    options = {**SMALL, "scale": 0.2, "softcap": 3.0, "sink_logits": (4.0, -np.inf, 0.0, 6.0)}
    cache, model = tq.KVCache(**options, backend=backend), Model(**options)
    assert_outputs(cache.step(*tokens), model.step(*tokens), gpu)
    assert cache.to_bytes() == model.to_bytes()


def test_log_sum_exp_of_a_call_that_takes_several_pieces(backend, gpu, rng):
    tokens = make_tokens(rng, 150)
    cache = small_cache(backend, window_dtype="float32")
    for result in cache.step(*tokens, return_lse=True), cache.attend(tokens.q, return_lse=True):
        assert_attention_accurate(result, tokens.q, tokens[1:], tokens[1:], half_precision=gpu)


def test_attend_changes_nothing(cpu_backend, rng):
    tokens = make_tokens(rng, 310)
    cache = small_cache(cpu_backend, tokens)
    before = snapshot(cache)
    cache.attend(tokens.q[:, :5])
    assert snapshot(cache) == before


def test_an_empty_cache_gives_zeros_and_an_empty_step_nothing(backend, rng):
    cache, tokens = small_cache(backend), make_tokens(rng, 2)
    output, lse = cache.attend(tokens.q, return_lse=True)
    assert not output.any()
    assert (lse == -np.inf).all()
    assert cache.step(*tokens.cut(0, 0)).shape == (4, 0, 64)
    assert [x.shape for x in cache.decode()] == [(2, 0, 64)] * 2


def test_strided_inputs_give_the_bytes_of_a_copy(backend, rng):
    tokens = make_tokens(rng, 310)
    fused = np.concatenate(tokens)[::-1, ::-1].transpose(1, 0, 2).copy()
    q, k, v = np.split(fused.transpose(1, 0, 2)[::-1, ::-1], [4, 6])
    cache = small_cache(backend)
    cache.append(k, v, q)
    assert cache.to_bytes() == small_cache(backend, tokens).to_bytes()


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_batch_equals_its_steps_one_by_one(backend, gpu, rng, threads):
    shapes = [(0, 1), (299, 2), (420, 1), (10, 0), (131, 1), (250, 140), (300, 3)]
    histories = [make_tokens(rng, length) for length, _ in shapes]
    steps = [make_tokens(rng, count) for _, count in shapes]
    caches = [small_cache(backend, tokens, threads=threads) for tokens in histories]
    outputs = tq.step_batch(caches, *zip(*steps, strict=True))

    rows = []
    for cache, history, step, output in zip(caches, histories, steps, outputs, strict=True):
        model = Model(**SMALL)
        model.step(*history)
        rows.append(np.stack([output, *model.step(*step)]))
        assert cache.to_bytes() == model.to_bytes()
    for together in np.concatenate(rows, axis=2), np.concatenate(rows[:5] + rows[6:], axis=2):
        assert_outputs(together[0], together[1:], gpu)


def test_the_last_positions_work_like_the_first(backend, gpu, rng):
    """With a sliding window, a file can place a cache just short of the limit."""
    options = {**SMALL, "sliding_window": 200}
    history, tokens = make_tokens(rng, 340), make_tokens(rng, 171)
    model = Model(**options)
    model.step(*history)
    fields, body = unpack_file(model.to_bytes())
    for name in "length", "first_held", "window_start":
        fields[name] += 2**31 - 512
    cache = tq.KVCache.from_bytes(pack_file(fields, body), backend)
    assert_outputs(cache.step(*tokens), model.step(*tokens), gpu)
    assert len(cache) == 2**31 - 1
    assert unpack_file(cache.to_bytes())[1] == unpack_file(model.to_bytes())[1]
    with pytest.raises(ValueError, match="past the limit of 2147483647"):
        cache.step(*tokens.cut(0, 1))
