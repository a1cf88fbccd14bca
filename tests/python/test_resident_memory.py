"""What the process keeps follows what its caches hold, in any order of growth and freeing."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="slabs are Linux's")

# The constant is the slabs' 8 MiB of spare, and as much for Python and malloc.
PRELUDE = """
    import mmap, pathlib

    def resident():
        return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    def grow(caches, pages, heads, dim, dtype="float16"):
        rows = np.random.default_rng(0).standard_normal((2, heads, 128, dim)).astype(dtype)
        for _ in range(pages):
            for cache in caches:
                cache.append(*rows)

    def check(caches):
        held, used = sum(cache.nbytes for cache in caches), resident() - start
        assert used <= 1.5 * held + 2**24, f"{used >> 20} MiB for caches of {held >> 20}"

    def new(heads, dim, **options):
        head = tq.HeadProfile("tq3", "tq3", (1.0,) * dim)
        profile = tq.LayerProfile((head,) * heads, dim)
        return tq.KVCache(heads, dim, profile=profile, min_tokens=0, threads=1, **options)

    grow([new(1, 64)], 4, 1, 64)
    start = resident()
"""


@pytest.mark.parametrize(("heads", "dim", "pages"), [(8, 128, 24), (1, 64, 200)])
def test_caches_that_grew_side_by_side_are_freed_apart(run_python, heads, dim, pages):
    run_python(f"""{PRELUDE}
    caches = [new({heads}, {dim}, hot_window=0) for _ in range(32)]
    grow(caches, {pages}, {heads}, {dim})
    for _ in range(4):
        check(caches)
        caches = caches[::2]
    check(caches)
    """)


def test_holes_are_filled_again_and_cuts_give_memory_back(run_python):
    run_python(f"""{PRELUDE}
    caches = [new(8, 128) for _ in range(16)]
    grow(caches, 24, 8, 128)
    caches = caches[::4]
    before = caches[0].to_bytes()
    start += len(before)
    others = [new(3, 64) for _ in range(16)]
    grow(others, 100, 3, 64)
    check(caches + others)
    for cache in others:
        cache.truncate(200)
    check(caches + others)
    assert caches[0].to_bytes() == before
    """)


def test_pages_that_are_too_large_for_a_slab(run_python):
    run_python(f"""{PRELUDE}
    caches = [new(40, 256) for _ in range(6)]
    grow(caches, 3, 40, 256)
    caches = caches[-1:]
    check(caches)
    """)
