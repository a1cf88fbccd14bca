"""Caches on a context whose allocator counts, and fails on request."""

import itertools

import numpy as np
import pytest
from cache_helpers import SMALL, make_tokens, small_cache

import turboquant_c as tq
from turboquant_c._kv_cache import cache as cache_module
from turboquant_c._native.context import Context
from turboquant_c._native.library import created, ffi, lib, struct


class Allocator:
    def __init__(self):
        self.live = {}
        self.calls = self.peak = 0
        self.fails_at = None
        self.wrong_sizes = []
        self.callbacks = {
            "allocate": ffi.callback("void *(void *, size_t)", self.allocate),
            "release": ffi.callback("void(void *, void *, size_t)", self.release),
        }

    @property
    def held(self):
        return sum(size for size, _ in self.live.values())

    def allocate(self, _user, size):
        self.calls += 1
        if self.calls == self.fails_at:
            return ffi.NULL
        memory = np.full(size + 63, 0xFF, np.uint8)  # NaN in every float format
        address = (memory.ctypes.data + 63) & -64
        self.live[address] = size, memory
        self.peak = max(self.peak, self.held)
        return ffi.cast("void *", address)

    def release(self, _user, pointer, size):
        if self.live.pop(int(ffi.cast("uintptr_t", pointer)), (None,))[0] != size:
            self.wrong_sizes.append(size)


ALLOCATORS = []  # a cache that a failed test leaves behind still calls its allocator


@pytest.fixture
def allocator(monkeypatch):
    """Serves every cache that the test makes."""
    allocator = Allocator()
    ALLOCATORS.append(allocator)
    context = Context(None, 0, 1)
    lib.tq_context_destroy(context.handle)
    options = struct("tq_context_options", threads=1, allocator=allocator.callbacks)
    context.handle = created("tq_context", lib.tq_context_create, options)
    monkeypatch.setattr(cache_module, "get_context", lambda *_: context)
    yield allocator
    assert not allocator.wrong_sizes


def observable(cache):
    fork = cache.fork()
    fork.commit(fork.drafted)
    return len(cache), cache.nbytes, fork.to_bytes()


CALLS = {
    "create": lambda cache, tokens: tq.KVCache(**SMALL, sink_logits=[0.0, 1.0]),
    "step": lambda cache, tokens: cache.step(*tokens, return_lse=True),
    "decode step": lambda cache, tokens: cache.step(*tokens.cut(0, 1)),
    "append": lambda cache, tokens: cache.append(tokens.k, tokens.v),
    "attend": lambda cache, tokens: cache.attend(tokens.q[:, :2]),
    "batch": lambda cache, tokens: tq.step_batch([cache.fork(), cache], *([x] * 2 for x in tokens)),
    "truncate": lambda cache, tokens: cache.truncate(200),
    "save and load": lambda cache, tokens: tq.KVCache.from_bytes(cache.to_bytes()),
    "drafted: draft": lambda cache, tokens: cache.step(*tokens, draft=True),
    "drafted: commit": lambda cache, tokens: cache.commit(150),
    "drafted: fork": lambda cache, tokens: cache.fork(),
}


@pytest.mark.parametrize("shared", [False, True], ids=["alone", "forked"])
@pytest.mark.parametrize("name", CALLS)
def test_each_allocation_may_fail(allocator, rng, name, shared):
    idle = allocator.held
    options = {"sliding_window": 350, "sink_logits": [0.0] * 4}
    cache, tokens = small_cache(None, make_tokens(rng, 310), **options), make_tokens(rng, 200)
    if name.startswith("drafted"):
        cache.step(*tokens, draft=True)
    fork = cache.fork() if shared else None
    before, held = observable(cache), allocator.held
    for failures in itertools.count():
        allocator.fails_at = allocator.calls + failures + 1
        try:
            CALLS[name](cache, tokens)
            break
        except MemoryError:
            pass
        assert allocator.held == held
        assert observable(cache) == before
    assert failures > 0
    assert allocator.calls < allocator.fails_at, "a failed allocation was ignored"
    allocator.fails_at = None
    assert not shared or observable(fork)[2] == before[2]
    del cache, fork
    assert allocator.held == idle


def test_nbytes_counts_every_byte_that_is_held(allocator, rng):
    idle = allocator.held
    cache = small_cache(None, rotation="dense", sink_logits=[0.0] * 4)
    for change in (
        lambda: cache.step(*make_tokens(rng, 1)),
        lambda: cache.append(*make_tokens(rng, 2500)[1:]),
        lambda: cache.step(*make_tokens(rng, 5), draft=True),
        lambda: cache.commit(2),
        lambda: cache.truncate(200),
        lambda: cache.truncate(0),
    ):
        change()
        assert cache.nbytes == allocator.held - idle
    cache.append(*make_tokens(rng, 500)[1:])
    fork = cache.fork()
    fork.step(*make_tokens(rng, 1))
    assert cache.nbytes + fork.nbytes - fork.shared_nbytes == allocator.held - idle


def test_a_long_call_compresses_as_it_goes(allocator, rng):
    cache = tq.KVCache(kv_heads=1, head_dim=128)
    k = rng.standard_normal((1, 16384, 128), np.float32)
    cache.append(k, k)
    # A page is held in both forms while it is sealed, and the guard's scratch is less than one.
    assert allocator.peak < cache.nbytes + 2 * 128 * 512


def test_a_decode_step_allocates_only_attentions_scratch(allocator, rng):
    cache = small_cache(None, make_tokens(rng, 310))
    calls = allocator.calls
    for _ in range(20):
        cache.step(*make_tokens(rng, 1))
    assert allocator.calls - calls == 20


def test_decoding_tiled_pages_allocates_nothing(allocator, rng):
    cache = small_cache(None, make_tokens(rng, 310))
    calls = allocator.calls
    cache.decode()
    assert allocator.calls == calls


def test_a_changed_file_is_refused_before_anything_is_allocated(allocator, rng):
    data = bytearray(small_cache(None, make_tokens(rng, 310)).to_bytes())
    data[-100] ^= 1
    calls = allocator.calls
    with pytest.raises(tq.CacheFileError):
        tq.KVCache.from_bytes(data)
    assert allocator.calls == calls
