"""Inputs that the stateless suites share."""

import functools
import hashlib
import pickle

import numpy as np
from hypothesis import strategies as st

import oracle
import turboquant_c as tq

BLOCK_FORMATS = list(oracle.FORMATS)
FLOAT_FORMATS = list(oracle.FLOATS)
# At, under and over each boundary of padding and blocks, and the head sizes of real models.
DIMS = [1, 7, 63, 64, 65, 80, 96, 127, 128, 129, 192, 256, 320, 512, 576]

seeds = st.integers(0, 2**32 - 1)


def gaussian(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def awkward_rows(rng, dim):
    """Rows that meet ties, zeros of both signs, subnormals and the ends of float32's range."""
    base = gaussian(rng, 12, dim)
    one_hot = np.eye(1, dim, dim // 2, np.float32)
    with np.errstate(under="ignore"):
        scaled = (
            base[:8] * np.float32([1e-44, 1e-39, 3e-38, 1e-37, 1e-30, 1e-12, 1e30, 1e36])[:, None]
        )
        wide = base[8:10] * np.exp2(rng.integers(-70, 20, (2, dim))).astype(np.float32)
    return np.concatenate(
        [
            scaled,
            wide,
            np.round(base[10:]),
            np.zeros((1, dim), np.float32),
            np.full((1, dim), -0.0, np.float32),
            np.ones((1, dim), np.float32),
            one_hot,
            one_hot * np.float32(-125_000) + base[:1],
            one_hot * np.float32(2.0**-126),
            one_hot * np.float32(1e38),
        ]
    )


def remembered(function):
    """Every back end gets the same seeded inputs, and the oracle takes longer than any of them.
    So it works each answer out once. Callers get copies, which they may change."""
    answers = {}

    @functools.wraps(function)
    def recall(*arguments, **options):
        question = pickle.dumps((arguments, options))
        if len(question) > 2**20:  # few are this large, and they would fill the memory
            return function(*arguments, **options)
        key = hashlib.sha256(question).digest()
        if key not in answers:
            answers[key] = pickle.dumps(function(*arguments, **options))
        return pickle.loads(answers[key])

    return recall


@remembered
def stored(x, fmt, **options):
    """`x` as attention takes it in `fmt`, and what that decodes to. The oracle does both, so a
    fault in the library's codec cannot hide one in its attention."""
    if fmt in oracle.FLOATS:
        rounded = x.astype(oracle.FLOATS[fmt])
        return rounded, rounded.astype(np.float32)
    dim = x.shape[-1]
    if not x.size:
        blocks = np.zeros((*x.shape[:-1], oracle.row_bytes(fmt, dim)), np.uint8)
        return tq.Quantized.from_blocks(blocks, fmt, dim, **options), x
    blocks = oracle.quantize(x, fmt, "unbiased", **options)
    decoded = oracle.dequantize(blocks, fmt, dim, **options)
    return tq.Quantized.from_blocks(blocks, fmt, dim, **options), decoded


def qkv(rng, heads=(4, 2), n=16, tokens=150, dim=128, value_dim=None):
    q_heads, kv_heads = heads
    return (
        gaussian(rng, q_heads, n, dim),
        gaussian(rng, kv_heads, tokens, dim),
        gaussian(rng, kv_heads, tokens, value_dim or dim),
    )


def uneven(rng, *shape):
    """Channels with their own offsets and sizes, as in a model."""
    channels = shape[0], 1, shape[-1]
    return gaussian(rng, *shape) * np.exp(0.5 * gaussian(rng, *channels)) + gaussian(rng, *channels)


def option_cases(rng, q_heads, n, tokens):
    visible = rng.random((q_heads, n, tokens)) < 0.6
    bias = np.where(visible, gaussian(rng, q_heads, n, tokens), np.float32(-np.inf))
    slopes = np.exp2(-np.linspace(1, 8, q_heads, dtype=np.float32))
    sinks = 3 + gaussian(rng, q_heads)
    return {
        "not causal": {"causal": False},
        "scale": {"scale": 0.21},
        "negative scale": {"scale": -0.1},
        "softcap": {"softcap": 1.5},
        "window": {"sliding_window": 41},
        "window of one": {"sliding_window": 1},
        "window, not causal": {"sliding_window": 20, "causal": False, "q_offset": 60},
        "early queries": {"q_offset": 66},
        "queries before the keys": {"q_offset": -5},
        "queries after the keys": {"q_offset": tokens + 10, "sliding_window": 30},
        "bool mask": {"mask": visible},
        "mask shared by heads": {"mask": visible[0], "causal": False},
        "mask shared by queries": {"mask": visible[:, :1]},
        "left padding": {"mask": np.arange(tokens) >= 70},
        "float32 mask": {"mask": bias},
        "float16 mask": {"mask": bias.astype(np.float16)},
        "bfloat16 mask": {"mask": bias.astype(oracle.FLOATS["bfloat16"])},
        "lowest float as mask": {
            "mask": np.where(visible, 0, np.finfo(np.float32).min).astype("f")
        },
        "mask scales": {"mask": bias, "mask_scales": slopes},
        "alibi": {"alibi_slopes": slopes},
        "alibi, not causal": {"alibi_slopes": slopes, "causal": False, "q_offset": 50},
        "sinks": {"sink_logits": sinks},
        "sinks of -inf": {"sink_logits": np.where(sinks > 3, sinks, np.float32(-np.inf))},
        "everything": {
            "scale": 0.3,
            "softcap": 4.0,
            "sliding_window": 90,
            "mask": bias,
            "mask_scales": slopes + 1,
            "alibi_slopes": slopes,
            "sink_logits": sinks,
        },
    }
