"""The tokens that a model is measured on."""

import weakref
from collections import Counter
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel

import turboquant_c as tq

from .._model.traits import Traits

_CONTEXT_NAMES = ("max_position_embeddings", "max_target_positions")  # the second is Whisper's

_checkpoint_tokenizers: "weakref.WeakKeyDictionary[PreTrainedModel, Any]"
_checkpoint_tokenizers = weakref.WeakKeyDictionary()


class NoMeasuringTextError(ValueError):
    """The model has no tokenizer that knows the text, or too short a context."""


def check_tokenizer(tokenizer: Any) -> None:
    if not (tokenizer is None or callable(tokenizer)) or isinstance(tokenizer, torch.nn.Module):
        raise TypeError(f"tokenizer must be the model's tokenizer, not {type(tokenizer).__name__}")


def measuring_tokens(model: PreTrainedModel, tokenizer: Any) -> list[int]:
    if tokenizer is None:
        tokenizer = _own_tokenizer(model)
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
    decoder = model.config.get_text_config(decoder=True)
    limits = (getattr(decoder, name, None) for name in _CONTEXT_NAMES)
    context = next(filter(None, limits), None)
    if context and Traits.of(model).own_numbering:
        context -= decoder.pad_token_id + 1
    try:
        tokens = tq.measuring_tokens(lambda x: tokenizer(x, verbose=False)["input_ids"], context)
    except ValueError as error:
        raise NoMeasuringTextError(str(error)) from None
    vocabulary = getattr(model.get_input_embeddings(), "num_embeddings", decoder.vocab_size)
    if max(tokens) >= vocabulary:
        raise ValueError(
            f"the tokenizer is another model's: it gives token {max(tokens)}, "
            f"and this model has {vocabulary}"
        )
    ((commonest, count),) = Counter(tokens).most_common(1)
    if 2 * count > len(tokens):
        raise NoMeasuringTextError(
            f"the tokenizer does not know the measuring text: most of it becomes token {commonest}"
        )
    return tokens


def _own_tokenizer(model: PreTrainedModel) -> Any:
    if model in _checkpoint_tokenizers:
        return _checkpoint_tokenizers[model]
    missing = "measuring a profile needs the model's tokenizer: give it as tokenizer="
    if not model.name_or_path:
        raise NoMeasuringTextError(missing)
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    except Exception as error:  # the hub, JSON and each kind of tokenizer have their own
        raise NoMeasuringTextError(f"{missing} (none loads from {model.name_or_path})") from error
    # For a folder with no tokenizer files, transformers makes one that knows no text.
    if set(tokenizer("a text")["input_ids"]) <= set(tokenizer.all_special_ids):
        raise NoMeasuringTextError(f"{missing} ({model.name_or_path} has none)")
    _checkpoint_tokenizers[model] = tokenizer
    return tokenizer
