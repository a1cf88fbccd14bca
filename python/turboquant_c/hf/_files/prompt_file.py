"""A prompt cache on disk: a safetensors file, laid out as docs/transformers.md says."""

import json
import os
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.cache_utils import LinearAttentionLayer

import turboquant_c as tq

from .._model import fingerprint
from .._model.adapters import adapter_state
from .._model.media import bytes_of
from .._profiles.source import Source
from .._state import recurrent
from .._state.contents import Contents
from .._state.history import EMBEDDING, PADDING, UNKNOWN, History, Integers
from .._state.layer import TurboQuantLayer
from .._support import device_of, placement
from . import tensor_file
from .tensor_file import Entry, Item, TensorFile

_FORMAT = "turboquant-c prompt cache"
_VERSIONS = ("1", "2")
_HISTORY = ("token_ids", "marks", "position_ids")
_PLACEMENT_OPTIONS = ("backend", "threads")


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    model = contents.model
    items: dict[str, Item] = dict(
        zip(_HISTORY, map(torch.from_numpy, contents.history.fields), strict=True)
    )
    options = {}
    for index, layer in enumerate(contents.layers):
        own: dict[str, Any] = {}
        if isinstance(layer, TurboQuantLayer):
            own = {f"sequence.{row}": cache for row, cache in enumerate(layer.rows)}
            given = layer.options.items()
            options[index] = {key: value for key, value in given if key not in _PLACEMENT_OPTIONS}
        elif isinstance(layer, LinearAttentionLayer):
            own = recurrent.states_of(layer)
        items |= {f"layers.{index}.{name}": item for name, item in own.items()}
    metadata = {
        "format": _FORMAT,
        "version": _VERSIONS[-1],
        "model": f"{model.name_or_path or model.config.model_type} in {model.dtype}",
        **fingerprint.fingerprint(model),
        "adapters": adapter_state(model),
        "horizon": str(contents.horizon),
        "options": json.dumps(options, default=_plain),
    }
    if contents.profile is not None:
        items["profile"] = torch.frombuffer(
            bytearray(contents.profile.to_bytes()), dtype=torch.uint8
        )
    if isinstance(source := contents.profiles, Source) and source.automatic:
        wanted = {"choice": source.choice, "optional": source.optional}
        metadata["automatic"] = json.dumps(
            wanted | {"awaited": contents.awaits_profile}, default=float
        )
    metadata["checksum"] = _checksum(
        metadata,
        {name: tensor_file.describe(item) for name, item in items.items()},
        lambda name, checksum: zlib.crc32(bytes_of(items[name]).cpu().numpy(), checksum),
    )
    tensor_file.write(path, items, metadata)


def read(path: str | os.PathLike[str], contents: Contents, tokenizer: Any) -> None:
    """Fills an empty cache."""
    name = os.fsdecode(path)
    with tensor_file.opened(path) as stream:
        file, entries = _checked(stream, name)
        _check_model(file.metadata, contents.model, name)
        if file.metadata["version"] == "1":
            history = _version_1_history(file.tensor(entries["token_ids"]).numpy(), contents)
            contents.horizon = history.length
        else:
            history = History(np.stack([file.tensor(entries[field]).numpy() for field in _HISTORY]))
            contents.horizon = int(file.metadata["horizon"])
        contents.history = history
        contents.note_model()
        contents.was_cut = True  # the file does not say
        try:
            _read_layers(file, entries, contents)
            _read_profile(file, entries, contents, tokenizer)
        except tq.CacheFileError as error:
            raise tq.CacheFileError(f"{name} is damaged: {error}") from None


def _checked(stream: Any, name: str) -> tuple[TensorFile, dict[str, Entry]]:
    try:
        file = TensorFile(stream)
        ours = file.metadata.get("format") == _FORMAT
        version = file.metadata.get("version")
        entries = file.entries() if ours and version in _VERSIONS else {}
    except ValueError as error:
        raise ValueError(f"{name} is not a prompt cache, or was cut short: {error}") from None
    if not ours:
        raise ValueError(f"{name} is a safetensors file, but not a prompt cache")
    if version not in _VERSIONS:
        raise ValueError(f"{name} has version {version}; this release reads up to {_VERSIONS[-1]}")
    stored = file.metadata.pop("checksum", None)
    if stored != _checksum(
        file.metadata, entries, lambda name, crc: file.crc32(entries[name], crc)
    ):
        raise ValueError(f"{name} is damaged: its checksum does not match")
    return file, entries


def _checksum(
    metadata: dict[str, str], entries: Mapping[str, Entry], add_bytes: Callable[[str, int], int]
) -> str:
    checksum = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name, entry in sorted(entries.items()):
        checksum = zlib.crc32(f"{name} {entry.label}".encode(errors="replace"), checksum)
        if ".sequence." not in name or metadata["version"] == "1":  # it has checksums of its own
            checksum = add_bytes(name, checksum)
    return f"{checksum:08x}"


def _check_model(metadata: dict[str, str], model: PreTrainedModel, name: str) -> None:
    if metadata["version"] == "1":
        same = metadata["fingerprint"] == fingerprint.version_1_fingerprint(model)
        difference = None if same else "its weights, dtype or config differ"
        if same and getattr(model, "peft_config", None):
            message = f"{name} does not say which adapters were active: it must be the present ones"
            warnings.warn(message, stacklevel=4)
    elif metadata["adapters"] != adapter_state(model):
        difference = "other adapters were active"
    else:
        difference = fingerprint.difference(metadata, model)
    if difference:
        raise ValueError(f"{name} was saved with another model ({metadata['model']}): {difference}")


def _version_1_history(tokens: Integers, contents: Contents) -> History:
    """It has neither marks nor position ids. Those of plain, unpadded text are certain."""
    traits = contents.traits
    media = np.isin(tokens, traits.placeholders)
    unknown = ((tokens == PADDING) | (media & traits.spatial)).cumsum(axis=1) > 0
    positions = np.where(unknown, UNKNOWN, np.arange(tokens.shape[1]))
    return History.of(tokens, (media | (tokens == EMBEDDING)).astype(np.int64), positions)


def _read_layers(file: TensorFile, entries: dict[str, Entry], contents: Contents) -> None:
    options, length = json.loads(file.metadata["options"]), contents.history.length
    layers, devices = contents.layers, _layer_devices(contents.model)
    given = next(iter(contents.attention_layers.values())).options
    while str(len(layers)) in options:  # which a model that loops over its layers had appended
        layers.append(TurboQuantLayer(given, sliding_window=None, shared=False))
    for index, layer in enumerate(layers):
        prefix, device = f"layers.{index}.", devices.get(index) or device_of(contents.model)
        own = {key.removeprefix(prefix): entries[key] for key in entries if key.startswith(prefix)}
        if isinstance(layer, TurboQuantLayer):
            where = placement(device) | given
            rows = [file.cache(own[f"sequence.{row}"], **where) for row in range(len(own))]
            layer.restore(rows, options[str(index)] | given, length)
        elif isinstance(layer, LinearAttentionLayer):
            states = {name: file.tensor(entry).to(device) for name, entry in own.items()}
            recurrent.restore(layer, states, length)


def _read_profile(
    file: TensorFile, entries: dict[str, Entry], contents: Contents, tokenizer: Any
) -> None:
    """The layers carry what they need. This is for the sequences that the cache reads later."""
    if "profile" in entries:
        contents.profile = tq.Profile.from_bytes(file.tensor(entries["profile"]).numpy())
    if "automatic" in file.metadata:
        wanted = json.loads(file.metadata["automatic"])
        source = Source(wanted["choice"], tokenizer, lazy=True, optional=wanted["optional"])
        contents.awaits_profile = wanted["awaited"]
    elif contents.profile is not None:
        source = Source(contents.profile)
    else:
        return
    if contents.profile is not None:
        source.remember(contents.model, contents.profile)
    contents.profiles = source


def _layer_devices(model: PreTrainedModel) -> dict[int, torch.device]:
    """Where each layer is, in a model that may be spread over several devices."""
    devices = (
        (module.layer_idx, device_of(module))
        for module in model.get_decoder().modules()
        if hasattr(module, "layer_idx")
    )
    return {index: device for index, device in devices if device.type != "meta"}


def _plain(option: Any) -> Any:
    """A numpy number as Python's, and a dtype as its name."""
    if isinstance(option, type):
        return option.__name__
    return option.item() if hasattr(option, "item") else str(option).removeprefix("torch.")
