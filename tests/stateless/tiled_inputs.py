"""Tiled pages for the stateless suites. The oracle seals and decodes them, so a fault in the
library's sealing cannot hide one in its attention."""

import numpy as np
from stateless_inputs import FLOAT_FORMATS, remembered

import oracle
import turboquant_c as tq
from oracle.guard import LADDER

PAGE = tq.PAGE_TOKENS
WIDTHS = list(LADDER)
SIDE_FORMATS = WIDTHS + FLOAT_FORMATS


def random_balance(rng, kv_heads, dim):
    """From 1 to 2, and exact as bfloat16."""
    return (1 + rng.integers(0, 128, (kv_heads, dim)) / 128).astype(np.float32)


def as_oracle_page(head, key_dim):
    if isinstance(head, tq.TiledHead):
        data, balance = head.data, None if head.balance is None else np.float32(head.balance)
    elif head.conditioned and head.key_format not in FLOAT_FORMATS:
        end = -1 - (2 * key_dim + 15) // 16 * 16
        data, factors = head.data[:end], head.data[end:][: 2 * key_dim]
        balance = np.frombuffer(factors, oracle.FLOATS["bfloat16"]).astype(np.float32)
    else:
        data, balance = head.data[:-1], None
    return oracle.Page(data, head.key_format, head.value_format, balance)


def rotation_of(page):
    return {"rotation": page.rotation, "seed": page.seed}


@remembered
def oracle_page(k, v, keys="tq3", values="tq3", balance=None, **rotation):
    """What tq.seal_tiled should give. Fewer rows than a page's are followed by zeros."""
    tokens = k.shape[1]
    k, v = (np.pad(x, ((0, 0), (0, PAGE - tokens), (0, 0))) for x in (k, v))
    heads = []
    for h in range(len(k)):
        factors = None if balance is None else balance[h]
        data = oracle.seal_tiled(k[h], v[h], keys, values, factors, **rotation).data
        heads.append(
            tq.TiledHead(data, keys, values, None if balance is None else factors.tolist())
        )
    return tq.TiledPage(heads, k.shape[-1], v.shape[-1], **rotation, tokens=tokens)


def oracle_pages(k, v, *formats, **options):
    starts = range(0, k.shape[1], PAGE)
    return [
        oracle_page(k[:, i : i + PAGE], v[:, i : i + PAGE], *formats, **options) for i in starts
    ]


@remembered
def decoded(*segments):
    """k and v as [kv_heads, tokens, dim], of tiled pages and pairs of floats."""

    def one(page):
        if not isinstance(page, tq.TiledPage):
            return [x.astype(np.float32) for x in page]
        dims = page.key_dim, page.value_dim
        heads = [
            oracle.decode_tiled(as_oracle_page(head, page.key_dim), *dims, **rotation_of(page))
            for head in page.heads
        ]
        return [np.stack(side)[:, : page.tokens] for side in zip(*heads, strict=True)]

    return [np.concatenate(side, axis=1) for side in zip(*map(one, segments), strict=True)]


def assert_same_pages(actual, expected):
    for got, wanted in zip(actual.heads, expected.heads, strict=True):
        oracle.assert_same_bits(*(np.frombuffer(head.data, np.uint8) for head in (got, wanted)))
    assert actual == expected


def side_at(page, head, side):
    """The format of "key" or "value" rows, where they start, and their size."""
    stored = page.heads[head]
    if side == "value":
        return stored.value_format, 0, page.value_dim
    keys_at = oracle.pages.side_bytes(stored.value_format, page.value_dim)
    return stored.key_format, keys_at, page.key_dim


def with_bytes(page, head, at, new):
    stored = page.heads[head]
    data = stored.data[:at] + new + stored.data[at + len(new) :]
    heads = list(page.heads)
    heads[head] = tq.TiledHead(data, stored.key_format, stored.value_format, stored.balance)
    return tq.TiledPage(heads, page.key_dim, page.value_dim, page.rotation, page.seed, page.tokens)


def last_part(fmt, dim):
    """Where the last block's part of a side starts, and its channels."""
    *earlier, size = oracle.codec.block_sizes(dim)
    return sum(oracle.pages.side_bytes(fmt, n) for n in earlier), size


def with_bad_row(page, head, side, row, bad=np.nan):
    """Spoils the last value of an exact row, or the scale of a compressed row's last block."""
    fmt, start, dim = side_at(page, head, side)
    if fmt in oracle.FLOATS:
        value = np.array(bad, oracle.FLOATS[fmt]).tobytes()
        return with_bytes(page, head, start + ((row + 1) * dim - 1) * len(value), value)
    part, size = last_part(fmt, dim)
    value = np.array(bad, oracle.FLOATS["bfloat16"]).tobytes()
    return with_bytes(page, head, start + part + 2 * size + 2 * row, value)


def with_bad_mean(page, head, side, bad=np.nan):
    """Spoils the mean of the last block's first channel."""
    fmt, start, dim = side_at(page, head, side)
    value = np.array(bad, oracle.FLOATS["bfloat16"]).tobytes()
    return with_bytes(page, head, start + last_part(fmt, dim)[0], value)
