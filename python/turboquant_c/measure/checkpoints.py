"""What every engine reads of a model's hub name or folder, with failures reduced to one line."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from .tokenizer import Tokenizer


def config_fields(name: str) -> dict[str, Any]:
    path = Path(name)
    if path.is_dir() and not (path / "config.json").exists():
        raise ValueError(f"the folder {name} has no config.json")
    if name.startswith((".", "/")) and not path.exists():
        raise ValueError(f"there is no folder {name}")
    with reading(name, "config"):
        fields, _ = transformers.PreTrainedConfig.get_config_dict(name)
        if not isinstance(fields, dict):
            raise ValueError("it is not a JSON object")
    return fields


def context_limit(positions: int | None, rope: Mapping[str, Any] | None) -> int | None:
    """From a config's most positions and its RoPE. Users add YaRN without raising the first."""
    if positions and rope and rope.get("rope_type", rope.get("type")) == "yarn":
        original = rope.get("original_max_position_embeddings") or positions
        return max(positions, int(original * (rope.get("factor") or 1)))
    return positions


def tokenizer(name: str) -> Tokenizer:
    with reading(name, "tokenizer"):
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    found = Tokenizer(loaded)
    # For a folder with no tokenizer files, transformers makes one that knows no text.
    if not set(found.encode("a text", 8)) - set(loaded.all_special_ids):
        raise ValueError(f"{name} has no tokenizer")
    return found


@contextmanager
def reading(name: str, part: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the hub, JSON, safetensors and the engines each have their own
        cause = _first_statement(error)
        if isinstance(error, OSError) and not Path(name).exists():
            cause = f"it is no folder here, and the hub did not supply it ({cause})"
        elif part == "weights" and config_fields(name).get("quantization_config"):
            cause += ". The profile of the unquantized model serves a quantized one too"
        raise ValueError(f"cannot load the {part} of {name}: {cause}") from error


def _first_statement(error: Exception) -> str:
    """Advice follows the first line, but one that ends in a colon has its cause on the next."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    last = next((index for index, line in enumerate(lines) if line[-1] != ":"), len(lines))
    return " ".join(lines[: last + 1]) or type(error).__name__
