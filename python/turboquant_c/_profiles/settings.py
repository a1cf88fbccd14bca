"""The numbers of a config.json that shape keys and logits, though no weight shows them."""

from collections.abc import Mapping
from typing import Any

_NAMES = (
    *("rope_theta", "partial_rotary_factor", "sliding_window"),
    *("query_pre_attn_scalar", "attention_multiplier", "attn_logit_softcapping"),
)
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")  # since transformers 5, and before


def attention_settings(config: Mapping[str, Any]) -> dict[str, float]:
    """Those that it gives. Engines have other defaults, so an absent one is unknown."""
    found = {name: config.get(name) for name in _NAMES}
    if sections := [config[name] for name in _ROPE_SECTIONS if name in config]:
        found |= _rope_settings(next(filter(None, sections), {}))
    return {name: x for name, x in found.items() if isinstance(x, int | float) and x}


def _rope_settings(rope: Mapping[str, Any]) -> dict[str, Any]:
    by_layer_type = {kind: x for kind, x in rope.items() if isinstance(x, Mapping)}
    if by_layer_type:
        return {
            f"{name} in {kind}": value
            for kind in ("full_attention", "sliding_attention")
            if kind in by_layer_type
            for name, value in _rope_settings(by_layer_type[kind]).items()
        }
    is_scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
    found = {name: rope[name] for name in _NAMES if name in rope}
    return found | {"RoPE factor": rope.get("factor") if is_scaled else 1}
