"""A rival's cache in transformers."""

from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig

from ..hf._support import RECURRENT_KINDS, layer_specs
from .rivals import Rival, SimulatedLayer
from .rounding import Rows


class SimulatedCache(DynamicCache):  # type: ignore[misc]
    def __init__(self, config: PreTrainedConfig, rival: Rival) -> None:
        super().__init__(config=config)
        self._rival = rival
        self._depth = config.get_text_config(decoder=True).num_hidden_layers
        self._is_hybrid = any(spec.kind in RECURRENT_KINDS for spec in layer_specs(config))
        self._simulated: dict[int, SimulatedLayer] = {}

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self._simulated.values())

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if layer_idx not in self._simulated:
            self._simulated[layer_idx] = self._rival.layer(layer_idx, self._depth, self._is_hybrid)
        known = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        k, v = (x.float().numpy(force=True) for x in (keys, values))
        stored, exact = self._simulated[layer_idx].step(
            k, v, keys.element_size(), getattr(known, "sliding_window", None)
        )
        keys, values = (torch.from_numpy(x).to(keys) for x in stored)
        held = super().update(keys, values, layer_idx, *args, **kwargs)
        return tuple(map(_ending_in, held, exact))


def _ending_in(held: torch.Tensor, newest: Rows) -> torch.Tensor:
    if not (count := min(newest.shape[2], held.shape[2])):
        return held
    return torch.cat([held[:, :, :-count], torch.from_numpy(newest[:, :, -count:]).to(held)], dim=2)
