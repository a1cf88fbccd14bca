"""Noticing that a model's weights have changed, cheaply enough for every step."""

import copy
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from .._arrays.buffers import address_and_strides
from ._identity import fingerprint

_SAMPLED_BYTES = 31


class _Seen(NamedTuple):
    fingerprint: str
    places: object
    # MLX writes into no memory that another array holds, so a change moves a weight from its twin.
    twins: list[mx.array]
    # A write through numpy does not, but shows in these views.
    views: list[np.ndarray[Any, Any]]
    samples: list[bytes]


class WeightWatch:
    def __init__(self) -> None:
        self._seen: _Seen | None = None

    def fingerprint(self, model: nn.Module) -> str:
        """It reads all the weights, but only when some may have changed."""
        weights: list[mx.array] = []
        scales: list[float] = []
        _gather(model, weights, scales)
        mx.eval(weights)
        places = list(map(address_and_strides, weights)), scales
        seen = self._seen
        if seen and seen.places == places and seen.samples == _bytes_of(seen.views):
            return seen.fingerprint
        self._seen = seen = None  # frees the weights that were replaced
        twins = list(map(copy.copy, weights))
        flat = (np.asarray(twin.reshape(-1).view(mx.uint8)) for twin in twins)
        views = [each[:: len(each) // _SAMPLED_BYTES | 1] for each in flat]
        self._seen = seen = _Seen(fingerprint(model), places, twins, views, _bytes_of(views))
        return seen.fingerprint

    def forget(self) -> None:
        """Lets go of the weights, which training is about to replace."""
        self._seen = None


def _bytes_of(views: list[np.ndarray[Any, Any]]) -> list[bytes]:
    return [view.tobytes() for view in views]


def _gather(node: Any, weights: list[mx.array], scales: list[float]) -> None:
    """What `parameters()` and `adapter_scales` find, without building a tree."""
    if isinstance(node, mx.array):
        weights.append(node)
    elif isinstance(node, dict):
        if "lora_a" in node:
            scales.append(getattr(node, "scale", 1.0))
        for name, child in node.items():
            if not str(name).startswith("_"):
                _gather(child, weights, scales)
    elif isinstance(node, list):
        for child in node:
            _gather(child, weights, scales)
