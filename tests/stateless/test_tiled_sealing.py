"""Sealing, replacing and decoding tiled pages give the oracle's bits."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from stateless_inputs import DIMS, FLOAT_FORMATS, awkward_rows, gaussian, uneven
from tiled_inputs import (
    PAGE,
    SIDE_FORMATS,
    WIDTHS,
    as_oracle_page,
    assert_same_pages,
    decoded,
    oracle_page,
    random_balance,
    rotation_of,
    side_at,
    with_bad_mean,
    with_bad_row,
)

import oracle
import turboquant_c as tq

not_finite = pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
sides = pytest.mark.parametrize("side", ["key", "value"])


def check_seal(backend, k, v, *formats, **options):
    page = tq.seal_tiled(k, v, *formats, backend=backend, **options)
    assert_same_pages(page, oracle_page(k, v, *formats, **options))
    for actual, expected in zip(tq.decode_tiled(page, backend=backend), decoded(page), strict=True):
        oracle.assert_same_bits(actual, expected)
    return page


def oracle_replaced(page, first, k, v):
    heads = [
        oracle.replace_tiled_rows(
            as_oracle_page(head, page.key_dim), first, k[h], v[h], **rotation_of(page)
        ).data
        for h, head in enumerate(page.heads)
    ]
    return replace(page, heads=[replace(h, data=d) for h, d in zip(page.heads, heads, strict=True)])


@pytest.mark.parametrize("keys", SIDE_FORMATS)
def test_any_pair_of_formats(backend, emulated, rng, keys):
    k, v = uneven(rng, 1, PAGE, 64), uneven(rng, 1, PAGE, 64)
    for values in [SIDE_FORMATS[SIDE_FORMATS.index(keys) - 2]] if emulated else SIDE_FORMATS:
        page = check_seal(backend, k, v, keys, values, balance=random_balance(rng, 1, 64))
        assert page.nbytes == tq.tiled_page_bytes(keys, values, 64)


@pytest.mark.parametrize("fmt", WIDTHS)
def test_each_width_in_both_sizes_of_block(backend, rng, fmt):
    check_seal(backend, uneven(rng, 2, PAGE, 192), uneven(rng, 2, PAGE, 192), fmt, fmt, seed=5)


@pytest.mark.parametrize("dim", [*DIMS, 191, 193, 4031, 4033, 4096])
def test_head_sizes(backend, emulated, rng, dim):
    if emulated and dim not in (1, 65, 129, 320):
        pytest.skip("slow on an emulator")
    keys, values = (SIDE_FORMATS[(dim + side) % len(SIDE_FORMATS)] for side in (0, 4))
    k, v = uneven(rng, 1, PAGE, dim), uneven(rng, 1, PAGE, 4097 - dim if dim > 4000 else dim)
    check_seal(backend, k, v, "tq3", values, balance=random_balance(rng, 1, dim))
    check_seal(backend, v, k, keys, "tq3")


@pytest.mark.parametrize("dtype", FLOAT_FORMATS)
def test_strided_rows_of_each_float_type(backend, rng, dtype):
    fused = uneven(rng, PAGE, 6, 80).astype(oracle.FLOATS[dtype]).swapaxes(0, 1)
    check_seal(backend, fused[:3, ::-1], fused[3:, :, :70], "tq4", "float16")


@pytest.mark.parametrize("fmt", ["tq3", "tq6"])
def test_the_dense_rotation(cpu_backend, rng, fmt):
    k, v = uneven(rng, 1, PAGE, 128), uneven(rng, 1, PAGE, 64)
    page = check_seal(cpu_backend, k, v, fmt, fmt, rotation="dense", seed=9)
    assert_same_pages(
        tq.replace_tiled_rows(page, 7, k[:, :3], v[:, :3], backend=cpu_backend),
        oracle_replaced(page, 7, k[:, :3], v[:, :3]),
    )


def test_threads_change_no_bit(cpu_backend, rng):
    k, v = uneven(rng, 5, PAGE, 256), uneven(rng, 5, PAGE, 128)
    one, many = (tq.seal_tiled(k, v, backend=cpu_backend, threads=n) for n in (1, 3))
    assert one == many
    np.testing.assert_array_equal(
        tq.decode_tiled(one, backend=cpu_backend, threads=3)[0], decoded(one)[0]
    )


AWKWARD_PAGES = {
    "zeros": lambda x: 0 * x,
    "constant": lambda x: np.full_like(x, 3.0),
    "constant, not a bfloat16": lambda x: np.full_like(x, 1.2345),
    "one live channel": lambda x: x * (np.arange(64) == 9),
    "one live token": lambda x: x * (np.arange(PAGE) == 9)[:, None],
    "means that cancel": lambda x: np.concatenate([x[:, :64], -x[:, :64]], axis=1),
    "subnormal": lambda x: x * np.float32(1e-38),
    "tiny": lambda x: x * np.float32(1e-30),
    "just under the limit": lambda x: np.sign(x) * np.nextafter(np.float32(2.0**120), 0),
    "channels far apart": lambda x: x * np.logspace(-30, 30, 64).astype(np.float32),
    "rows far apart": lambda x: x * np.logspace(-37, 35, PAGE).astype(np.float32)[:, None],
}


@pytest.mark.parametrize("case", AWKWARD_PAGES)
@pytest.mark.parametrize("formats", [("tq3", "tq8"), ("tq5", "tq2")], ids="/".join)
def test_awkward_pages(backend, rng, case, formats):
    k, v = (AWKWARD_PAGES[case](gaussian(rng, 1, PAGE, 64)) for _ in "kv")
    balance = np.exp2(rng.integers(0, 17, (1, 64))).astype(np.float32)
    check_seal(backend, k, v, *formats, balance=balance)


def test_a_value_near_zero_stays_so_beside_others_with_an_offset(backend, rng):
    """Such a token often takes most of a head's attention. Its row is a thousandth of the others',
    so each of those has a share of 2^-16, and the mean is under 127 * 2^-16 of their offset."""
    k, v = gaussian(rng, 2, 1, PAGE, 64)
    v += 3
    v[0, 40] *= 1e-3
    _, found = tq.decode_tiled(check_seal(backend, k, v))
    assert oracle.rms(found[0, 40] - v[0, 40]) < 3 * PAGE * 2**-16


def test_a_profile_gives_each_head_its_formats_and_balance(backend, rng):
    k, v = (uneven(rng, 3, PAGE, dim).astype(np.float16) for dim in (64, 80))
    balance = random_balance(rng, 3, 64)
    widths = [("tq5", "tq2"), ("exact", "tq4"), ("tq3", "exact")]
    heads = [tq.HeadProfile(*pair, tuple(b)) for pair, b in zip(widths, balance, strict=True)]
    page = tq.seal_tiled(k, v, profile=tq.LayerProfile(tuple(heads), 80), backend=backend)
    for h, pair in enumerate(widths):
        formats = (width.replace("exact", "float16") for width in pair)
        alone = oracle_page(k[h : h + 1], v[h : h + 1], *formats, balance=balance[h : h + 1])
        assert page.heads[h] == alone.heads[0]
    np.testing.assert_array_equal(tq.decode_tiled(page, backend=backend)[1], decoded(page)[1])


@pytest.mark.parametrize("fmt", ["tq3", "tq8", "float32"])
@pytest.mark.parametrize("dtype", FLOAT_FORMATS)
@pytest.mark.parametrize(("first", "count"), [(0, 1), (31, 34), (100, None), (127, None)])
def test_decoding_some_rows_saturates(backend, rng, fmt, dtype, first, count):
    k, v = uneven(rng, 2, PAGE, 70), uneven(rng, 2, PAGE, 64) * np.float32(1e5)
    page = oracle_page(k, v, fmt, fmt, random_balance(rng, 2, 70))
    rows = tq.decode_tiled(page, first, count, dtype=dtype, backend=backend)
    for actual, whole in zip(rows, decoded(page), strict=True):
        expected = oracle.arithmetic.clamp(whole[:, first:][:, :count], dtype)
        oracle.assert_same_bits(actual, expected.astype(oracle.FLOATS[dtype]))


@pytest.mark.parametrize("fmt", SIDE_FORMATS)
@pytest.mark.parametrize(("first", "count"), [(0, 1), (3, 2), (29, 70), (127, 1), (0, PAGE)])
def test_replacing_rows_leaves_the_others_alone(backend, emulated, rng, fmt, first, count):
    if emulated and first not in (3, 29):
        pytest.skip("slow on an emulator")
    k, v = uneven(rng, 1, PAGE, 150), uneven(rng, 1, PAGE, 64)
    page = oracle_page(k, v, fmt, fmt, random_balance(rng, 1, 150))
    new_k, new_v = uneven(rng, 1, count, 150), uneven(rng, 1, count, 64)
    changed = tq.replace_tiled_rows(page, first, new_k, new_v, backend=backend)
    assert_same_pages(changed, oracle_replaced(page, first, new_k, new_v))

    rows = slice(first, first + count)
    for before, after in zip(decoded(page), decoded(changed), strict=True):
        assert (before[:, rows] != after[:, rows]).any(axis=-1).all()
        oracle.assert_same_bits(np.delete(after, rows, 1), np.delete(before, rows, 1))
    restored = tq.replace_tiled_rows(changed, first, k[:, rows], v[:, rows], backend=backend)
    assert_same_pages(restored, page)


@pytest.mark.parametrize("fmt", ["tq3", "tq6", "tq8"])
def test_replacing_with_awkward_rows(backend, rng, fmt):
    rows = awkward_rows(rng, 64)
    rows = rows[np.abs(rows).max(axis=-1) < 2.0**120][None]
    page = oracle_page(*np.zeros((2, 1, PAGE, 64), np.float32), fmt, fmt)
    changed = tq.replace_tiled_rows(page, 25, rows, rows, backend=backend)
    assert_same_pages(changed, oracle_replaced(page, 25, rows, rows))


@pytest.mark.parametrize("formats", [("tq3", "float16"), ("bfloat16", "tq5")], ids="/".join)
def test_replacing_one_side(backend, rng, formats):
    page = oracle_page(uneven(rng, 2, PAGE, 64), uneven(rng, 2, PAGE, 80), *formats)
    k, v = uneven(rng, 2, 9, 64), uneven(rng, 2, 9, 80)
    both, keys_at = oracle_replaced(page, 60, k, v), side_at(page, 0, "key")[1]
    new_keys = tq.replace_tiled_rows(page, 60, k=k, backend=backend)
    new_values = tq.replace_tiled_rows(page, 60, v=v, backend=backend)
    for h in range(2):
        old, new = page.heads[h].data, both.heads[h].data
        assert new_keys.heads[h].data == old[:keys_at] + new[keys_at:]
        assert new_values.heads[h].data == new[:keys_at] + old[keys_at:]
    assert tq.replace_tiled_rows(page, 60, k[:, :0], backend=backend) == page


@sides
@pytest.mark.parametrize("fmt", ["tq3", "float32"])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [(np.nan, "NaN"), (np.inf, "NaN"), (-np.inf, "NaN"), (-(2.0**120), "too large")],
)
def test_a_bad_value_is_named(backend, rng, side, fmt, bad, cause):
    rows = {"key": gaussian(rng, 2, PAGE, 150), "value": gaussian(rng, 2, PAGE, 150)}
    page = oracle_page(*rows.values(), fmt, fmt)
    rows[side][1, 77, -1] = bad
    with pytest.raises(ValueError, match=f"{side} row 77 of head 1 .*{cause}"):
        tq.seal_tiled(*rows.values(), fmt, fmt, backend=backend)
    with pytest.raises(ValueError, match=f"{side} row 7 of head 1 .*{cause}"):
        tq.replace_tiled_rows(page, 20, *(x[:, 70:80] for x in rows.values()), backend=backend)


@sides
def test_a_value_that_an_exact_side_cannot_hold(backend, rng, side):
    rows = {"key": gaussian(rng, 1, PAGE, 64), "value": gaussian(rng, 1, PAGE, 64)}
    rows[side][0, 5, 3] = np.nextafter(np.float32(65520), 0)
    check_seal(backend, *rows.values(), "float16", "float16")
    rows[side][0, 5, 3] = 65520  # the least that rounds to infinity
    with pytest.raises(ValueError, match=f"{side} row 5 of head 0 is too large"):
        tq.seal_tiled(*rows.values(), "float16", "float16", backend=backend)


@pytest.mark.parametrize("fmt", ["tq3", "tq8"])
def test_a_balance_that_makes_a_key_overflow(backend, rng, fmt):
    k, v = gaussian(rng, 2, 1, PAGE, 64)
    with pytest.raises(ValueError, match=r"key row \d+ of head 0 is too large"):
        tq.seal_tiled(1e30 * k, v, fmt, balance=np.full((1, 64), 1e-20), backend=backend)


@not_finite
@sides
@pytest.mark.parametrize("fmt", ["tq3", "tq8", "float16"])
def test_decoding_a_damaged_page(backend, rng, side, fmt, bad):
    whole = oracle_page(gaussian(rng, 2, PAGE, 150), gaussian(rng, 2, PAGE, 150), fmt, fmt)
    page = with_bad_row(whole, 1, side, 40, bad)
    with pytest.raises(ValueError, match=f"{side} row 10 of head 1 "):
        tq.decode_tiled(page, 30, backend=backend)
    for actual, expected in zip(
        tq.decode_tiled(page, 41, backend=backend), decoded(whole), strict=True
    ):
        oracle.assert_same_bits(actual, expected[:, 41:])
    if fmt in WIDTHS:
        with pytest.raises(ValueError, match=rf"{side} row \d+ of head 1 "):
            tq.decode_tiled(with_bad_mean(whole, 1, side, bad), 41, backend=backend)


def test_sizes():
    assert tq.tiled_page_bytes("tq3", "tq3", 128) == 104 * PAGE
    assert tq.tiled_page_bytes("tq3", "tq3", 64) == 54 * PAGE
    for keys, values in zip(SIDE_FORMATS, reversed(SIDE_FORMATS), strict=True):
        expected = sum(map(oracle.pages.side_bytes, (keys, values), (193, 7)))
        assert tq.tiled_page_bytes(keys, values, 193, 7) == expected


def test_a_page_is_a_value(rng):
    page = tq.seal_tiled(*gaussian(rng, 2, 2, PAGE, 64), balance=random_balance(rng, 2, 64))
    assert pickle.loads(pickle.dumps(page)) == page
    assert len({page, replace(page), replace(page, tokens=5)}) == 2
    assert tq.decode_tiled(replace(page, tokens=5), 2)[0].shape == (2, 3, 64)


def profile_of(kv_heads):
    return tq.LayerProfile((tq.HeadProfile("tq3", "tq3", (1.0,) * 64),) * kv_heads, 64)


def hidden(page):
    return replace(page, heads=[replace(head, data=None) for head in page.heads])


REFUSED = {
    r"must have shape \[kv_heads, 128, dim\]": lambda x, _: tq.seal_tiled(x[:, 1:], x[:, 1:]),
    r"not \(128, 64\) and": lambda x, _: tq.seal_tiled(x[0], x[0]),
    r"and \(1, 128, 64\)": lambda x, _: tq.seal_tiled(x, x[:1]),
    "number of heads must be at least 1": lambda x, _: tq.seal_tiled(x[:0], x[:0]),
    "value_dim must be at least 1": lambda x, _: tq.seal_tiled(x, x[..., :0]),
    "key_dim must be at most 4096": lambda x, _: tq.seal_tiled(np.tile(x, 65), x),
    "keys must be one of .* not 'tq7'": lambda x, _: tq.seal_tiled(x, x, "tq7"),
    r"balance must have shape \[2, dim\]": lambda x, _: tq.seal_tiled(x, x, balance=x[0, 0]),
    "balance of 64 factors, not 128": lambda x, _: tq.seal_tiled(x, x, balance=x[..., 0]),
    "head 0 must be positive": lambda x, _: tq.seal_tiled(x, x, balance=0 * x[:, 0]),
    "positive and finite": lambda x, _: tq.seal_tiled(x, x, balance=np.full((2, 64), 3.4e38)),
    "profile is for 3 KV heads": lambda x, _: tq.seal_tiled(x, x, profile=profile_of(3)),
    "one layer's": lambda x, _: tq.seal_tiled(x, x, profile="auto"),
    "either": lambda x, _: tq.seal_tiled(x, x, balance=x[:, 0], profile=profile_of(2)),
    "needs k, v or both": lambda _, page: tq.replace_tiled_rows(page, 0),
    "count is 9, and must be from 0 to 8": lambda x, p: tq.replace_tiled_rows(p, 120, x[:, :9]),
    "first must be at least 0": lambda x, page: tq.replace_tiled_rows(page, -1, x[:, :1]),
    r"v must have shape \(2, 3, 64\)": lambda x, p: tq.replace_tiled_rows(p, 0, x[:, :3], x),
    r"k must have shape \(2, 0, 64\)": lambda x, page: tq.replace_tiled_rows(page, 0, x[0, 0]),
    "has no data": lambda x, page: tq.replace_tiled_rows(hidden(page), 0, x),
    "must be a Page, not tuple": lambda x, _: tq.decode_tiled((x, x)),
    "first must be at most 127": lambda _, page: tq.decode_tiled(page, 128),
    "count must be at most 28": lambda _, page: tq.decode_tiled(page, 100, 29),
    "must hold 6912 bytes, not 3": lambda _, p: replace(
        p, heads=[tq.TiledHead(b"abc", "tq3", "tq3")]
    ),
    "must hold 10112 bytes": lambda _, page: replace(page, key_dim=128),
    "data must be bytes": lambda *_: tq.TiledHead(bytearray(6912), "tq3", "tq3"),
    "must be a TiledHead": lambda _, page: replace(page, heads=[page.heads[0].data]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments(rng, message):
    x = gaussian(rng, 2, PAGE, 64)
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message](x, tq.seal_tiled(x, x))
