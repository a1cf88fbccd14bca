"""Committed blocks and tiled pages. What they decode to may never change.

When a format is added, append its cases from the oracle:

    PYTHONPATH=tests:python python tests/stateless/test_golden.py
"""

import base64
import hashlib
import json
from itertools import islice, product
from pathlib import Path

import numpy as np
import pytest

import oracle
import turboquant_c as tq
from oracle.codec import pack
from oracle.guard import LADDER
from oracle.rotations import splitmix64

GOLDEN = Path(__file__).parents[1] / "golden" / "blocks.json"
GOLDEN_PAGES = GOLDEN.with_name("tiled_pages.json")
PAGE_DIMS = 24, 64


def source_rows(dim, count=2):
    """Rows of exact fractions, from the format's own generator rather than numpy's."""
    words = islice(splitmix64(dim), count * dim)
    return np.float32([(word >> 48) / 2**13 - 4 for word in words]).reshape(count, dim)


def digest(array):
    return hashlib.sha256(array.astype("<f4").tobytes()).hexdigest()[:16]


def make_case(fmt, dim, scale, rotation, seed):
    x = source_rows(dim)
    blocks = oracle.quantize(x[:1], fmt, scale, rotation, seed)
    return {
        "format": fmt,
        "dim": dim,
        "scale": scale,
        "rotation": rotation,
        "seed": seed,
        "decoded": digest(oracle.dequantize(blocks, fmt, dim, rotation, seed)),
        "dot": float(oracle.dot(x[1:], blocks, fmt, rotation, seed)[0, 0]),
        "blocks": blocks.tobytes().hex(),
    }


def make_cases():
    settings = [(dim, "norm", "hadamard", 42) for dim in (1, 63, 64, 65, 127, 128, 129)]
    settings += [(192, "unbiased", "hadamard", 7), (128, "norm", "dense", 42)]
    return [make_case(fmt, *setting) for fmt, setting in product(oracle.FORMATS, settings)]


def page_source():
    """Keys, values and a balance. One value is near zero, so that rows count unequally."""
    k, v = (source_rows(dim, tq.PAGE_TOKENS) + np.float32(1) for dim in PAGE_DIMS)
    v[5] /= 2
    return k, v, 1 + np.arange(PAGE_DIMS[0], dtype=np.float32) / 8


def make_page(keys, values):
    k, v, balance = page_source()
    page = oracle.seal_tiled(k, v, keys, values, balance)
    return {
        "keys": keys,
        "values": values,
        "decoded": digest(np.hstack(oracle.decode_tiled(page, *PAGE_DIMS))),
        "page": base64.b64encode(page.data).decode(),
    }


def make_pages():
    """Each width on either side."""
    return [make_page(keys, LADDER[index - 1]) for index, keys in enumerate(LADDER)]


def test_the_oracle_still_makes_the_golden_bytes():
    assert make_cases() == json.loads(GOLDEN.read_text())
    assert make_pages() == json.loads(GOLDEN_PAGES.read_text())


def test_codes_are_packed_as_documented():
    assert pack(np.arange(8), 3).tobytes() == bytes.fromhex("88C6FA")
    assert pack(np.array([1, 2]), 4).tobytes() == bytes.fromhex("21")


@pytest.mark.parametrize("fmt", oracle.FORMATS)
def test_golden_blocks(backend, gpu, fmt):
    cases = [case for case in json.loads(GOLDEN.read_text()) if case["format"] == fmt]
    assert cases
    for case in cases:
        if gpu and case["rotation"] == "dense":
            continue
        rotation = case["rotation"], case["seed"]
        qx = tq.Quantized.from_blocks(bytes.fromhex(case["blocks"]), fmt, case["dim"], *rotation)
        x, query = source_rows(case["dim"])
        assert digest(tq.dequantize(qx, backend=backend)) == case["decoded"], case
        assert tq.dot(query, qx, backend=backend)[0] == case["dot"], case
        encoded = tq.quantize(x, fmt, case["scale"], *rotation, backend=backend)
        assert encoded.blocks.tobytes().hex() == case["blocks"], case


@pytest.mark.parametrize("keys", LADDER)
def test_golden_tiled_pages(backend, keys):
    [case] = (case for case in json.loads(GOLDEN_PAGES.read_text()) if case["keys"] == keys)
    k, v, balance = page_source()
    head = tq.TiledHead(base64.b64decode(case["page"]), keys, case["values"], balance.tolist())
    page = tq.TiledPage([head], *PAGE_DIMS)
    assert digest(np.dstack(tq.decode_tiled(page, backend=backend))) == case["decoded"]
    sealed = tq.seal_tiled(
        k[None], v[None], keys, case["values"], balance=balance[None], backend=backend
    )
    assert sealed == page


if __name__ == "__main__":
    for path, made in (GOLDEN, make_cases()), (GOLDEN_PAGES, make_pages()):
        kept = json.loads(path.read_text())
        cases = kept + made[len(kept) :]
        path.write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")
