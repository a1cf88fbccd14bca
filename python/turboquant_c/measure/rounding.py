"""How other caches round a row. Each function gives back what attention would then read."""

import functools
import itertools
from statistics import NormalDist

import numpy as np
import numpy.typing as npt

BLOCK = 32  # of ggml's formats
_LARGEST_FP8 = 448
_LLOYD_ROUNDS = 200
_TINY = 1e-8

Rows = npt.NDArray[np.float32]


def in_fp8(rows: Rows) -> Rows:
    """E4M3 with a scale of 1, which saturates."""
    import ml_dtypes  # here, so that the command starts without it

    return rows.clip(-_LARGEST_FP8, _LARGEST_FP8).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)


def in_even_steps(rows: Rows, bits: int) -> Rows:
    """From a row's least value to its greatest. The least and the step are kept in float16."""
    least = rows.min(axis=-1, keepdims=True)
    step = np.maximum((rows.max(axis=-1, keepdims=True) - least) / (2**bits - 1), _TINY)
    codes: Rows = np.floor((rows - least) / step + 0.5)
    return codes * _in_float16(step) + _in_float16(least)


def in_centroids(rows: Rows, bits: int) -> Rows:
    """Lloyd-Max codes after a Hadamard transform, scaled back to the row's own length."""
    dim, centroids = rows.shape[-1], _centroids(bits)
    length = np.linalg.norm(rows, axis=-1, keepdims=True)
    standard = _rotated(rows, dim) * (dim**0.5 / (length + _TINY))
    chosen = centroids[np.digitize(standard, (centroids[1:] + centroids[:-1]) / 2)]
    chosen *= _in_float16(length) / np.linalg.norm(chosen, axis=-1, keepdims=True)
    return _rotated(chosen, dim)


def in_blocks(rows: Rows, bits: int, widest_rotation: int | None = None) -> Rows:
    """ggml's q4_0 or q8_0, after the Hadamard transform that llama.cpp applies."""
    dim = rows.shape[-1]
    padded = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -dim % BLOCK)])
    blocks = _rotated(padded, widest_rotation or dim).reshape(-1, BLOCK)
    blocks = round_q4_0(blocks) if bits == 4 else round_q8_0(blocks)
    return _rotated(blocks.reshape(padded.shape), widest_rotation or dim)[..., :dim]


def round_q4_0(blocks: Rows) -> Rows:
    """Codes run from -8 to 7, and the value of largest magnitude takes -8."""
    largest = np.take_along_axis(blocks, abs(blocks).argmax(axis=1, keepdims=True), axis=1)
    scale = largest / np.float32(-8)
    codes: Rows = np.floor(_in_steps(blocks, scale) + 0.5).clip(max=7)
    return codes * _in_float16(scale)


def round_q8_0(blocks: Rows) -> Rows:
    scale = abs(blocks).max(axis=1, keepdims=True) / 127
    return _in_steps(blocks, scale).round() * _in_float16(scale)


def _in_steps(blocks: Rows, scale: Rows) -> Rows:
    steps: Rows = np.divide(blocks, scale, out=np.zeros_like(blocks), where=scale != 0)
    return steps


def _in_float16(values: Rows) -> Rows:
    return values.astype(np.float16).astype(np.float32)


def _rotated(rows: Rows, widest: int) -> Rows:
    """In parts of the largest power of two that divides a row. Twice gives the rows back."""
    dim = rows.shape[-1]
    size = min(dim & -dim, 1 << (widest - 1).bit_length())
    return (rows.reshape(-1, size) @ _hadamard(size)).reshape(rows.shape)


@functools.cache
def _hadamard(size: int) -> Rows:
    """Orthonormal and symmetric, so its own inverse."""
    matrix: Rows = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(size**0.5)


@functools.cache
def _centroids(bits: int) -> Rows:
    """Of a standard normal variable, by Lloyd's rule: each moves to the mean of its cell."""
    normal, count = NormalDist(), 2**bits
    centroids = [normal.inv_cdf((index + 0.5) / count) for index in range(count)]
    for _ in range(_LLOYD_ROUNDS):
        edges = [-np.inf, *((a + b) / 2 for a, b in itertools.pairwise(centroids)), np.inf]
        centroids = [
            (normal.pdf(low) - normal.pdf(high)) / (normal.cdf(high) - normal.cdf(low))
            for low, high in itertools.pairwise(edges)
        ]
    return np.array(centroids, np.float32)
