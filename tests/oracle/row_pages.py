"""The row pages of release 0.1: what they decode to, and the page that each migrates to."""

from typing import NamedTuple

import numpy as np

from .arithmetic import FLOATS, bf16, clamp, f32, flush
from .codec import block_bytes, block_sizes, cut, row_bytes
from .pages import PAGE_TOKENS, Page, load_rows, side_of_blocks


class RowPage(NamedTuple):
    data: bytes
    key_format: str
    value_format: str
    conditioned: bool = False
    logit_error: float = 0.0


def parts_of(page, key_dim, value_dim):
    """The bytes of the keys and of the values, then the means and the balance, or None."""
    value_bytes = PAGE_TOKENS * row_bytes(page.value_format, value_dim)
    key_bytes = PAGE_TOKENS * row_bytes(page.key_format, key_dim)
    values, keys, rest = cut(np.frombuffer(page.data, np.uint8), [value_bytes, key_bytes, 0])
    if not page.conditioned:
        return keys, values, None, None
    return keys, values, *load_rows(rest[: 4 * key_dim], "bfloat16", key_dim)


@np.errstate(all="ignore")
def decode_row_page(page, key_dim, value_dim, **rotation):
    """The page's keys and values as float32."""
    keys, values, means, balance = parts_of(page, key_dim, value_dim)
    k = load_rows(keys, page.key_format, key_dim, **rotation)
    if page.conditioned:
        k = clamp(flush(means + flush(balance * k)))
    return k, load_rows(values, page.value_format, value_dim, **rotation)


def migrate_side(data, fmt, dim, means, factor, are_keys):
    if fmt in FLOATS:
        return data.tobytes()
    sizes = [block_bytes(fmt, n) for n in block_sizes(dim)]
    blocks = cut(data.reshape(PAGE_TOKENS, -1).copy(), sizes)
    kind = FLOATS["bfloat16"] if fmt == "tq3_qjl" else f32
    for block in blocks:
        scales = bf16(flush(block[:, :4].copy().view(kind).astype(f32) * f32(factor)))
        block[:, :4] = scales.astype(kind).view(np.uint8)
    means = np.zeros(dim, f32) if means is None else means
    return side_of_blocks(np.hstack(blocks), means, fmt, are_keys)


def migrate_row_page(page, key_dim, value_dim):
    keys, values, means, balance = parts_of(page, key_dim, value_dim)
    factor = 2.0 ** np.floor(np.log2(float(balance.min()))) if page.conditioned else 1
    data = migrate_side(values, page.value_format, value_dim, None, 1, False)
    data += migrate_side(keys, page.key_format, key_dim, means, factor, True)
    balance = balance / f32(factor) if page.conditioned else None
    return Page(data, page.key_format, page.value_format, balance, page.logit_error)
