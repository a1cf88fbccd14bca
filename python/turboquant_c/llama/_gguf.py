"""What a GGUF file says of its model's cache."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from .._extras import needs_extra
from ..measure.memory import LayerShape

# A cache with these options is as large as one conversation gets in the plug-in, which keeps a
# whole first page exact, and the three pages that end each of its last three prompts.
CACHE_OPTIONS = {"min_tokens": 0, "sink_tokens": 128, "hot_window": 256 + 9 * 128}


class Shapes(NamedTuple):
    layers: dict[LayerShape, int]
    context_limit: int | None


def is_gguf(model: str) -> bool:
    """By its first bytes, since the files in a download cache have no suffix."""
    if not Path(model).is_file():
        return model.lower().endswith(".gguf")
    with open(model, "rb") as file:
        return file.read(4) == b"GGUF" or model.lower().endswith(".gguf")


def _settings(path: Path) -> dict[str, Any]:
    """Those of the model's architecture, without its name."""
    with needs_extra("gguf"):
        from gguf import GGUFReader
    try:
        fields = GGUFReader(path).fields
        prefix = fields["general.architecture"].contents() + "."
        return {
            x.removeprefix(prefix): fields[x].contents() for x in fields if x.startswith(prefix)
        }
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        raise ValueError(f"{path} is not a model's GGUF file, or its first part: {error}") from None


def read_shapes(path: Path) -> Shapes:
    """A sliding window is left out: only llama.cpp's code says which layers have one."""
    settings = _settings(path)
    if "attention.kv_lora_rank" in settings:
        raise ValueError(f"{path} has latent attention, which the plug-in leaves as it is")
    count = settings.get("block_count", 0)

    def for_each_layer(name: str, default: Any) -> list[int]:
        value = settings.get(name, default)
        return value if isinstance(value, list) else [value] * count

    heads = for_each_layer("attention.head_count", 0)
    kv_heads = for_each_layer("attention.head_count_kv", heads)
    own = count - settings.get("attention.shared_kv_layers", 0)
    own -= settings.get("nextn_predict_layers", 0)
    interval = settings.get("full_attention_interval", 1)  # the layers between are recurrent
    layers: Counter[LayerShape] = Counter()
    for layer in range(interval - 1, own, interval):
        if heads[layer] and kv_heads[layer]:
            usual = settings.get("embedding_length", 0) // heads[layer]
            dims = (settings.get(f"attention.{side}_length", usual) for side in ("key", "value"))
            layers[LayerShape(kv_heads[layer], *dims)] += 1
    if not layers:
        raise ValueError(f"{path} has no layer with keys and values")
    return Shapes(layers, settings.get("context_length"))
