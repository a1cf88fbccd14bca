"""Drafts, truncation and forks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cache_helpers import (
    SMALL,
    assert_outputs,
    make_profile,
    make_tokens,
    sealed_pages,
    small_cache,
    snapshot,
)
from cache_model import Model

import turboquant_c as tq

EDGES = {
    "sinks": (1, {}),
    "new page": (129, {}),
    "activation": (297, {}),
    "seal": (425, {}),
    "sliding window": (329, {"sliding_window": 200}),
}


@pytest.mark.parametrize("edge", EDGES)
def test_rejected_drafts_leave_no_trace(backend, gpu, rng, edge):
    length, options = EDGES[edge]
    tokens, later = make_tokens(rng, length + 6), make_tokens(rng, 128)
    base = small_cache(backend, tokens.cut(0, length), **options)
    for accepted in (0, 2, 3, 6):
        drafting, plain = base.fork(), base.fork()
        drafting.step(*tokens.cut(length, length + 4), draft=True)
        drafting.step(*tokens.cut(length + 4), draft=True)
        assert (sealed_pages(drafting), drafting.first_held) == (
            sealed_pages(base),
            base.first_held,
        )
        drafting.commit(accepted)
        q, k, v = tokens.cut(length, length + accepted)
        plain.append(k, v, q)
        assert gpu or snapshot(drafting) == snapshot(plain)
        for cache in drafting, plain:
            cache.append(later.k, later.v)
        assert drafting.to_bytes() == plain.to_bytes()


def test_four_drafted_queries_equal_four_single_steps(backend, gpu, rng):
    history, tokens = make_tokens(rng, 310, group=8), make_tokens(rng, 4, group=8)
    cache, model = small_cache(backend, history), Model(**SMALL)
    model.step(*history)
    expected = model.step(*tokens)
    assert_outputs(cache.fork().step(*tokens, draft=True), expected, gpu)
    singles = [cache.step(*tokens.cut(i, i + 1)) for i in range(4)]
    assert_outputs(np.concatenate(singles, axis=1), expected, gpu)


def test_drafts_without_queries(backend, rng):
    _, k, v = make_tokens(rng, 310)
    drafting, plain = small_cache(backend), small_cache(backend)
    drafting.append(k, v, draft=True)
    drafting.commit(305)
    plain.append(k[:, :305], v[:, :305])
    assert drafting.to_bytes() == plain.to_bytes()


def test_calls_that_have_to_wait_for_a_commit(rng):
    cache, tokens = small_cache(), make_tokens(rng, 3)
    cache.step(*tokens, draft=True)
    for call in lambda: cache.step(*tokens), lambda: cache.append(*tokens[1:]), cache.to_bytes:
        with pytest.raises(tq.CacheStateError, match="3 drafted tokens await a commit"):
            call()
    with pytest.raises(tq.CacheStateError, match="2 query heads"):
        cache.step(tokens.q[:2], tokens.k, tokens.v, draft=True)
    for accepted in (-1, 4):
        with pytest.raises(ValueError, match=f"{accepted}"):
            cache.commit(accepted)
    assert (len(cache), cache.drafted) == (3, 3)


@pytest.mark.parametrize("dropped", [1, 8, 256, 290, 396, 650, 652])
def test_rollback_reaches_into_sealed_pages(backend, gpu, rng, dropped):
    options = {**SMALL, "hot_window": 256}
    history, later = make_tokens(rng, 652), make_tokens(rng, 32)
    cache, model = small_cache(backend, history, **options), Model(**options)
    model.step(*history)
    whole, saved = cache.fork(), cache.to_bytes()
    cache.truncate(652 - dropped)
    model.truncate(652 - dropped)
    fork = cache.fork()
    assert_outputs(fork.step(*later), model.step(*later), gpu)
    assert fork.to_bytes() == model.to_bytes()
    assert len(cache) == 652 - dropped
    assert whole.to_bytes() == saved


CUT_SCHEMES = {
    "default": {},
    "profile": {
        "profile": make_profile(np.random.default_rng(0), [("tq2", "tq4"), ("tq6", "tq3")])
    },
    "classic": {"keys": "tq3_qjl", "condition_keys": False},
    "conditioned QJL": {"keys": "tq3_qjl"},
}


@pytest.mark.parametrize("scheme", CUT_SCHEMES)
def test_rows_of_a_page_that_is_cut_and_refilled_do_not_decay(backend, rng, scheme):
    cache = small_cache(backend, make_tokens(rng, 310), **CUT_SCHEMES[scheme])
    first = np.stack(cache.decode())[..., :200, :]
    for request in range(3):
        cache.truncate(200)
        if request == 1:
            cache = tq.KVCache.from_bytes(cache.to_bytes(), backend)
        q, k, v = make_tokens(rng, 110)
        cache.append(k, v, q)
        assert sealed_pages(cache) == 2
        now = np.stack(cache.decode())[..., :200, :]
        np.testing.assert_array_equal(now, first)


def test_keys_that_do_not_suit_a_cut_page_make_it_exact(backend, rng):
    history, later = make_tokens(rng, 310), make_tokens(rng, 110)
    later.k[1] += 50
    cache, model = small_cache(backend, history), Model(**SMALL)
    model.step(*history)
    for each in cache, model:
        each.truncate(200)
        each.step(*later)
    assert [head.key_pages for head in cache.report()] == [{"tq3": 2}, {"tq3": 1, "float16": 1}]
    assert cache.to_bytes() == model.to_bytes()


def test_a_reopened_page_may_be_sealed_again_at_the_limit_of_its_type(backend, rng):
    for dtype, largest in ("float16", 65504), ("bfloat16", 2.0**119 * 1.99), ("float32", 1.3e36):
        k = rng.choice(np.float32([-largest, largest]), (2, 300, 64))
        cache = small_cache(backend, window_dtype=dtype, max_logit_error=None)
        cache.append(k, k)
        cache.truncate(200)
        cache.append(k[:, :100], k[:, :100])
        assert sealed_pages(cache) == 2
        assert np.isfinite(cache.decode()).all()


def test_a_sliding_window_refuses_a_rollback_that_needs_freed_tokens(backend, rng):
    cache = small_cache(backend, make_tokens(rng, 400), sliding_window=200)
    before = snapshot(cache)
    with pytest.raises(tq.CacheStateError, match=r"freed those before 132.*at least 331"):
        cache.truncate(330)
    assert snapshot(cache) == before
    cache.truncate(331)
    cache.truncate(0)
    assert (len(cache), cache.first_held) == (0, 0)


@pytest.mark.parametrize("length", [-1, 11])
def test_truncate_refuses_a_length_that_the_cache_never_had(rng, length):
    with pytest.raises(ValueError, match=f"{length}"):
        small_cache(None, make_tokens(rng, 10)).truncate(length)


def test_a_fork_that_steps_owns_one_page_and_its_books(rng):
    shape = {"kv_heads": 2, "head_dim": 128}
    cache = tq.KVCache(**shape)
    cache.append(*make_tokens(rng, 1500, **shape)[1:])
    forks = [cache.fork() for _ in range(32)]
    for fork in forks:
        fork.step(*make_tokens(rng, 1, **shape))
    page, books = 2 * 128 * 512, cache.nbytes - sum(head.nbytes for head in cache.report())
    assert all(page < fork.nbytes - fork.shared_nbytes <= page + books for fork in forks)
    del fork, forks
    assert cache.shared_nbytes == 0


def test_forks_on_threads_do_not_disturb_each_other(cpu_backend, rng):
    base = small_cache(cpu_backend, make_tokens(rng, 400))
    futures = [make_tokens(rng, 60) for _ in range(8)]

    def grow(fork, tokens, dropped):
        fork.truncate(len(fork) - dropped)
        for i in range(60):
            fork.step(*tokens.cut(i, i + 1))
            fork = fork.fork()
        return fork.to_bytes()

    drops = range(0, 320, 40)
    expected = list(map(grow, [base.fork() for _ in drops], futures, drops))
    forks = [base.fork() for _ in drops]
    del base
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(grow, forks, futures, drops)) == expected


@pytest.mark.parametrize("first_cut", [900, 650, 70])
def test_resuming_stores_the_bytes_of_a_cache_that_was_never_cut(rng, first_cut):
    tokens = make_tokens(rng, 900)
    options = {
        "hot_window": 100,
        "min_tokens": 400,
        "profile": make_profile(rng, [("tq3", "tq2"), ("tq4", "tq3")]),
    }
    whole = small_cache(None, tokens, **options)
    whole.truncate(first_cut)
    # Pages start at 4, 132, 260 and so on. By 900 tokens, those before 772 are sealed.
    expected = {0: 0, 3: 3, 60: 4, 399: 4, 400: 260, 487: 260, 488: 388, 650: 516, 871: 644}
    for length, kept in (expected | {872: 872, 900: 900}).items():
        if length <= first_cut:
            cache = whole.fork()
            assert cache.resume_length(length) == kept
            cache.truncate(kept)
            cache.step(*tokens.cut(kept, length))
            never_cut = small_cache(None, tokens.cut(0, length), **options)
            assert cache.to_bytes() == never_cut.to_bytes()


@pytest.mark.parametrize(
    "options",
    [{"min_tokens": 901}, {"sliding_window": 50}, {"keys": "float32", "values": "float32"}],
    ids=["not sealed", "freed", "exact pages"],
)
def test_nothing_is_read_again_if_nothing_is_compressed(rng, options):
    cache = small_cache(None, make_tokens(rng, 900), hot_window=256, **options)
    assert cache.resume_length(880) == 880
