"""What no engine and no cast changes in a model's weights: their signs, and nearly their sizes.

It uses only operators that numpy, torch and MLX share, so that weights stay on their device.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from .._arrays.views import Array

_PLAIN_DTYPES = ("float32", "float16", "bfloat16")
_GROUPS = 12  # of layers, each with one scale, so that a deep model's identity stays short
_VALUES_AT_ONCE = 1 << 22
_LEAST_SQUARE = 1e-12  # some norms start at zero


def summarize(attention: Iterable[Iterable[Array]]) -> tuple[list[int], dict[str, float]]:
    """The set sign bits of each layer's matrices, and the log scale of each group of layers.

    Both are empty if a layer has no matrices, or quantized ones.
    """
    layers = []
    for matrices in attention:
        sign_bits, squares = 0, _LEAST_SQUARE
        for matrix in matrices:
            if str(matrix.dtype).rpartition(".")[2] not in _PLAIN_DTYPES:
                return [], {}
            for rows in _in_float32(matrix):
                sign_bits += _sign_bits(rows)
                squares += _squares(rows)
        if not sign_bits:
            return [], {}
        layers.append((sign_bits, math.log(squares) / 2))
    layers.sort()  # engines need not list them in one order
    groups = range(min(len(layers), _GROUPS))
    scales = {f"group {i}": sum(scale for _, scale in layers[i::_GROUPS]) for i in groups}
    return [sign_bits for sign_bits, _ in layers], scales


def log_scale(vector: Array) -> float:
    return math.log(_LEAST_SQUARE + sum(map(_squares, _in_float32(vector.reshape(1, -1))))) / 2


def _in_float32(matrix: Array) -> Iterator[Array]:
    step = max(_VALUES_AT_ONCE // matrix.shape[1], 1)
    for start in range(0, matrix.shape[0], step):
        rows = matrix[start : start + step]
        if isinstance(rows, np.ndarray):
            yield rows.astype(np.float32)
        elif hasattr(rows, "detach"):
            yield rows.detach().float()
        else:
            yield rows.astype(rows.__array_namespace__().float32)


def _sign_bits(rows: Array) -> int:
    """A small weight may have been cast to -0, whose inverse is negative."""
    with np.errstate(divide="ignore", over="ignore"):
        return int((1 / rows < 0).sum().item())


def _squares(rows: Array) -> float:
    return float((rows * rows).sum(-1).sum().item())
