"""Attention on tiled pages, against float64 and within the documented bound."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stateless_inputs import gaussian, option_cases, qkv, seeds, stored, uneven
from tiled_inputs import (
    PAGE,
    SIDE_FORMATS,
    WIDTHS,
    decoded,
    oracle_page,
    oracle_pages,
    random_balance,
    with_bad_mean,
    with_bad_row,
)

import oracle
import turboquant_c as tq
from turboquant_c._arrays.inputs import view_of
from turboquant_c._arrays.placement import begin
from turboquant_c._native.library import checked, ffi, lib, struct
from turboquant_c._stateless.pages import place_heads

# Each has the 64 rows that the bound is stated for.
decode_and_prefill = pytest.mark.parametrize(
    ("heads", "n"), [((64, 16), 1), ((4, 2), 37)], ids=["decode", "prefill"]
)
# With codes the bound is loose enough to hide a small mistake; with an exact side it is tighter.
three_kinds = pytest.mark.parametrize(
    "formats", [("tq3", "tq3"), ("tq8", "float16"), ("float16", "tq8")], ids="/".join
)
sides = pytest.mark.parametrize("side", ["key", "value"])


@pytest.fixture(scope="session")
def check(backend, gpu):
    """Holds attention over `segments`, which stand for k and v, to the bound. `intact` stands in
    for segments whose hidden slots are spoiled."""

    def check(q, k, v, segments, intact=None, threads=None, **options):
        result = tq.attention(
            q, segments=segments, return_lse=True, backend=backend, threads=threads, **options
        )
        held = decoded(*(intact or segments))
        oracle.assert_attention_accurate(result, q, (k, v), held, half_precision=gpu, **options)

    return check


def halves(*arrays):
    """Values that every float format holds, so that an exact side has no error to excuse one."""
    return [x.astype(oracle.FLOATS["bfloat16"]).astype("e").astype("f") for x in arrays]


def context(rng, heads, n, tokens, dim=64, value_dim=None):
    q = gaussian(rng, heads[0], n, dim)
    return q, *halves(*(uneven(rng, heads[1], tokens, d) for d in (dim, value_dim or dim)))


@pytest.mark.parametrize("keys", SIDE_FORMATS)
@pytest.mark.parametrize(("heads", "n"), [((64, 2), 1), ((2, 1), 37)], ids=["decode", "prefill"])
def test_any_pair_of_formats(check, emulated, rng, keys, heads, n):
    q, k, v = context(rng, heads, n, 2 * PAGE)
    balance = random_balance(rng, heads[1], 64)
    for values in [SIDE_FORMATS[SIDE_FORMATS.index(keys) - 3]] if emulated else SIDE_FORMATS:
        check(q, k, v, oracle_pages(k, v, keys, values, balance))


@pytest.mark.parametrize("fmt", WIDTHS)
@pytest.mark.parametrize("group", [1, 2, 3, 4, 5, 8])
def test_each_width_in_a_decode_step(backend, gpu, emulated, rng, fmt, group):
    """The kernels take up to four query heads at once, in their own way for each count."""
    if emulated and group != 4:
        pytest.skip("slow on an emulator")
    q, k, v = context(rng, (2 * group, 2), -(-32 // group), 2 * PAGE, 192, 128)
    pages = oracle_pages(k, v, fmt, fmt, random_balance(rng, 2, 192))
    steps = [tq.attention(x, segments=pages, backend=backend) for x in np.split(q, q.shape[1], 1)]
    oracle.assert_attention_accurate(
        np.concatenate(steps, 1), q, (k, v), decoded(*pages), half_precision=gpu, causal=False
    )


@three_kinds
@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [
        (1, 63),
        (7, 9),
        (63, 65),
        (65, 1),
        (127, 129),
        (128, 128),
        (129, 127),
        (576, 512),
        (4096,) * 2,
    ],
)
def test_head_sizes(check, narrowest_head, emulated, rng, formats, dim, value_dim):
    if emulated and dim > 129:
        pytest.skip("slow on an emulator")
    dim, value_dim = max(dim, narrowest_head), max(value_dim, narrowest_head)
    q, k, v = context(rng, (8, 1), 8, PAGE, dim, value_dim)
    check(q, k, v, oracle_pages(k, v, *formats, random_balance(rng, 1, dim)))


@three_kinds
@decode_and_prefill
@pytest.mark.parametrize("case", option_cases(np.random.default_rng(0), 1, 1, 1))
def test_options_over_sinks_pages_and_a_tail(check, emulated, rng, formats, heads, n, case):
    if emulated and formats != ("tq3", "tq3"):
        pytest.skip("slow on an emulator")
    heads, tokens = (heads[0], 2), 4 + 2 * PAGE + 11
    q, k, v = context(rng, heads, n, tokens)
    pages = oracle_pages(k[:, 4:-11], v[:, 4:-11], *formats, random_balance(rng, 2, 64))
    segments = [(k[:, :4], v[:, :4]), *pages, (k[:, -11:], v[:, -11:])]
    check(q, k, v, segments, **option_cases(rng, heads[0], n, tokens)[case])


@pytest.mark.parametrize(("heads", "n"), [((64, 2), 1), ((4, 2), 37)], ids=["decode", "prefill"])
@pytest.mark.parametrize("threads", [1, 3])
def test_each_page_and_head_has_its_own_formats_and_balance(check, rng, heads, n, threads):
    """What a kernel keeps from one page must not leak into the next."""
    q, k, v = context(rng, heads, n, 8 * PAGE, 80)
    balances = [None, *(random_balance(rng, 1, 80) ** 3 for _ in range(2))]
    balances[1:] = halves(*balances[1:])

    def head(h, at):
        rows = np.s_[h : h + 1, at : at + PAGE]
        formats = rng.choice(["tq4", "tq5", "tq8", "float16"], 2).tolist()
        return oracle_page(k[rows], v[rows], *formats, balances[rng.integers(3)]).heads[0]

    pages = [tq.TiledPage([head(0, at), head(1, at)], 80, 80) for at in range(0, 8 * PAGE, PAGE)]
    check(q, k, v, pages, threads=threads)


def test_beside_blocks_and_row_pages(backend, gpu, rng):
    q, k, v = context(rng, (4, 2), 20, 50 + 3 * PAGE)
    (keys, first_k), (values, first_v) = stored(k[:, :50], "tq4"), stored(v[:, :50], "tq4")
    pages = oracle_pages(k[:, 50:-PAGE], v[:, 50:-PAGE], "tq4", "tq4", random_balance(rng, 2, 64))
    last = k[:, -PAGE:], v[:, -PAGE:]
    segments = [(keys, values), *pages, tq.seal_page(*last, "float16", "float16")]
    result = tq.attention(q, segments=segments, return_lse=True, backend=backend)
    held = decoded((first_k, first_v), *pages, last)
    oracle.assert_attention_accurate(result, q, (k, v), held, half_precision=gpu)


@pytest.mark.parametrize("rotation", ["hadamard", "dense"])
def test_another_rotation(check, gpu, rng, rotation):
    if gpu and rotation == "dense":
        pytest.skip("the dense rotation needs a CPU")
    q, k, v = context(rng, (4, 1), 16, PAGE, 192)
    check(q, k, v, oracle_pages(k, v, "tq4", "tq3", rotation=rotation, seed=7))


def test_pages_share_one_rotation(rng):
    q, k, v = qkv(rng, tokens=PAGE, dim=64)
    page = tq.seal_tiled(k, v)
    with pytest.raises(ValueError, match="one rotation and seed"):
        tq.attention(q, segments=[page, replace(page, seed=1)])


def spoiled(page, rows):
    for head in range(len(page.heads)):
        for row in rows:
            page = with_bad_row(with_bad_row(page, head, "key", row), head, "value", row)
    return page


@pytest.mark.parametrize(
    "formats", [("tq3", "tq3"), ("tq8", "float16"), ("float32", "tq5"), ("float16", "float16")]
)
@pytest.mark.parametrize(("heads", "n"), [((64, 2), 1), ((4, 2), 20)], ids=["decode", "prefill"])
class TestHiddenSlots:
    """They hold NaN: as a value in an exact side, and as a scale beside codes."""

    @pytest.mark.parametrize("filled", [1, 17, 127])
    def test_the_rest_of_a_partly_filled_page(self, check, rng, formats, heads, n, filled):
        q, k, v = context(rng, heads, n, PAGE + filled)
        full, last = oracle_pages(k, v, *formats)
        segments = [full, spoiled(last, range(filled, PAGE))]
        check(q, k, v, segments, intact=[full, last], causal=False)

    @pytest.mark.parametrize("case", ["bool mask", "float mask", "causal", "window"])
    def test_what_no_query_sees(self, check, rng, formats, heads, n, case):
        positions = np.arange(2 * PAGE)
        scattered = positions % 3 == 0
        options, hidden = {
            "bool mask": ({"mask": ~scattered}, scattered),
            "float mask": ({"mask": np.where(scattered, -np.inf, 0.5).astype("e")}, scattered),
            "causal": ({"q_offset": 150}, positions >= 150 + n),
            "window": ({"sliding_window": 150}, positions <= 2 * PAGE - n - 150),
        }[case]
        q, k, v = context(rng, heads, n, 2 * PAGE)
        pages = oracle_pages(k, v, *formats)
        segments = list(map(spoiled, pages, map(np.flatnonzero, hidden.reshape(2, PAGE))))
        check(q, k, v, segments, intact=pages, **options)

    def test_a_page_with_no_data(self, backend, gpu, rng, formats, heads, n):
        q, k, v = context(rng, heads, n, 3 * PAGE)
        pages = oracle_pages(k, v, *formats)
        held, present = decoded(*pages), np.array([[0, 1, 1], [1, 0, 0]], bool)
        for p, page in enumerate(pages):
            pairs = zip(page.heads, present[:, p], strict=True)
            pages[p] = replace(
                page, heads=[h if kept else replace(h, data=None) for h, kept in pairs]
            )
        result = tq.attention(q, segments=pages, return_lse=True, backend=backend)
        mask = present.repeat(PAGE, 1).repeat(heads[0] // 2, 0)[:, None]
        oracle.assert_attention_accurate(result, q, (k, v), held, half_precision=gpu, mask=mask)


@sides
@pytest.mark.parametrize("fmt", ["tq3", "tq8", "float16"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("n", [1, 20])
def test_a_bad_row_is_named_by_its_position(backend, rng, side, fmt, bad, n):
    """Not even a softcap and a weight that rounds to zero hide it."""
    q, k, v = context(rng, (4, 2), n, 4 + 2 * PAGE, 150)
    first, second = oracle_pages(k[:, 4:], v[:, 4:], fmt, fmt)
    segments = [(k[:, :4], v[:, :4]), first, with_bad_row(second, 1, side, 77, bad)]
    faint = np.where(np.arange(4 + 2 * PAGE) == 209, np.float32(-1000), np.float32(0))
    for options in {}, {"softcap": 5.0, "mask": faint}:
        with pytest.raises(ValueError, match=f"{side} row 209 of head 1 "):
            tq.attention(q, segments=segments, backend=backend, **options)


@pytest.mark.parametrize("damage", ["key mean", "value mean", "key balance"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("n", [1, 20])
def test_a_damaged_mean_or_balance_spoils_a_page_that_is_seen(check, backend, rng, damage, bad, n):
    q, k, v = context(rng, (64, 2), n, 2 * PAGE, 150)
    first, second = oracle_pages(k, v)
    side, part = damage.split()
    if part == "mean":
        damaged = with_bad_mean(second, 1, side, bad)
    else:
        head = replace(second.heads[1], balance=(1.0,) * 149 + (bad,))
        damaged = replace(second, heads=[second.heads[0], head])
    with pytest.raises(ValueError, match=rf"{side} row (12[89]|1[3-9]\d|2\d\d) of head 1 "):
        tq.attention(q, segments=[first, damaged], backend=backend)
    check(q, k, v, [first, damaged], intact=[first, second], mask=np.arange(2 * PAGE) < PAGE)


def test_finite_inputs_that_overflow(backend, rng):
    q, k, v = context(rng, (4, 2), 3, PAGE)
    q[1, 2] *= 1e30
    with pytest.raises(ValueError, match=r"query row 2 of head 1 .*overflow"):
        tq.attention(q, segments=oracle_pages(k * np.float32(1e30), v), backend=backend)


class NativeAttention:
    """Causal tq_attend on tiled pages, for the arguments that Python does not pass on."""

    def __init__(self, backend, q, pages, change_entries=lambda entries: None):
        self.call = call = begin(backend, None)
        entries = place_heads(call, [head for page in pages for head in page.heads])
        change_entries(entries)
        table = self.place(np.frombuffer(ffi.buffer(entries), np.uint8))
        self.output = call.output(None, (*q.shape[:2], pages[0].value_dim), "float32")
        self.args = struct(
            "tq_attention_args",
            query_heads=len(q),
            kv_heads=len(pages[0].heads),
            query_count=q.shape[1],
            key_dim=q.shape[2],
            queries=self.place(q).rows(),
            query_position=len(pages) * PAGE - q.shape[1],
            causal=True,
            output=self.output.rows(),
            tiled=(0, len(pages) * PAGE, table.pointer()),
        )

    def place(self, x):
        return self.call.place(view_of(x, "x"), "x")

    def run(self, launch=ffi.NULL):
        checked(lib.tq_attend, self.call.context.handle, self.args, launch)
        self.call.finish()
        return self.output.array


@three_kinds
@pytest.mark.parametrize("length", [0, 5, PAGE, PAGE + 70])
def test_a_length_in_back_end_memory(backend, gpu, rng, formats, length):
    q, k, v = context(rng, (8, 2), 8, 2 * PAGE)
    first, second = pages = oracle_pages(k, v, *formats)
    second = spoiled(second, range(max(length - PAGE, 0), PAGE))
    native = NativeAttention(backend, q, [first, second])
    native.args.length = native.place(np.int32([length])).pointer("int32_t")
    original, held = ([x[:, :length] for x in pair] for pair in ((k, v), decoded(*pages)))
    oracle.assert_attention_accurate(native.run(), q, original, held, half_precision=gpu)


@pytest.mark.parametrize("threads", [1, 3, 7])
@pytest.mark.parametrize(("heads", "n"), [((64, 1), 1), ((4, 2), 37)], ids=["decode", "prefill"])
def test_phases(cpu_backend, rng, threads, heads, n):
    q, k, v = context(rng, heads, n, 5 * PAGE)
    pages = oracle_pages(k, v, "tq4", "tq3", random_balance(rng, heads[1], 64))
    native, size = NativeAttention(cpu_backend, q, pages), ffi.new("int64_t *")
    launch = struct("tq_launch", phase=lib.TQ_PHASE_PARTIAL, thread_count=threads)
    checked(lib.tq_attention_scratch_bytes, native.call.context.handle, native.args, launch, size)
    launch.scratch = native.place(np.full(size[0], 0xFF, np.uint8)).pointer()
    launch.scratch_bytes = size[0]
    for launch.phase in lib.TQ_PHASE_PARTIAL, lib.TQ_PHASE_REDUCE:
        for launch.thread_index in reversed(range(threads)):
            output = native.run(launch)
    oracle.assert_attention_accurate(output, q, (k, v), decoded(*pages))


@pytest.mark.parametrize("field", ["key_format", "value_format"])
@pytest.mark.parametrize("number", [lib.TQ_FORMAT_TQ3_QJL, lib.tq_format_count(), 255])
@pytest.mark.parametrize("n", [1, 20])
def test_a_format_that_no_tiled_page_has(backend, gpu, rng, field, number, n):
    q, k, v = context(rng, (64, 2), n, 2 * PAGE)
    pages = oracle_pages(k, v)
    native = NativeAttention(backend, q, pages, lambda entries: setattr(entries[3], field, number))
    with pytest.raises(ValueError, match=r"row \d+ of head 1 is in a page .* unknown format"):
        native.run()
    native.args.query_position = PAGE - n
    oracle.assert_attention_accurate(
        native.run(), q, (k, v), decoded(*pages), half_precision=gpu, q_offset=PAGE - n
    )


@given(
    seed=seeds,
    group=st.sampled_from([1, 2, 3, 4, 7, 8]),
    kv_heads=st.integers(1, 2),
    tokens=st.integers(70, 400),
    dims=st.tuples(*2 * [st.sampled_from([48, 64, 96, 128, 160])]),
    formats=st.tuples(*2 * [st.sampled_from(SIDE_FORMATS)]),
    causal=st.booleans(),
    sliding_window=st.none() | st.integers(2, 300),
    softcap=st.none() | st.floats(1, 50),
)
def test_any_combination(
    check, seed, group, kv_heads, tokens, dims, formats, causal, sliding_window, softcap
):
    rng = np.random.default_rng(seed)
    q, k, v = context(rng, (group * kv_heads, kv_heads), -(-64 // group), tokens, *dims)
    pages = oracle_pages(k, v, *formats, random_balance(rng, kv_heads, dims[0]))
    check(q, k, v, pages, causal=causal, sliding_window=sliding_window, softcap=softcap)
