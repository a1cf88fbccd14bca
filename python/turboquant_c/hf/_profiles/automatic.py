"""A model's own profile: a kept one, a new one, or the one that it had a few training steps ago."""

import weakref
from typing import Any, NamedTuple

from transformers import PreTrainedModel

import turboquant_c as tq

from ..._profiles.finding import AUTO
from ..._profiles.kept import kept_for_any_tokenizer
from .._model.fingerprint import settings_of
from .._model.revision import Snapshot
from .measuring import measure_on
from .tokens import NoMeasuringTextError, measuring_tokens

# Queries and keys that both grow by this much raise a logit's error by a fifth. A bit halves it.
_MOST_DRIFT = 0.1


class _Found(NamedTuple):
    conditions: object  # all that shaped it but the weights
    weights: Snapshot
    profile: tq.Profile


_last: "weakref.WeakKeyDictionary[PreTrainedModel, _Found]" = weakref.WeakKeyDictionary()


def own_profile(
    model: PreTrainedModel, own: tq.ModelIdentity, tokenizer: Any, *, exact: bool
) -> tq.Profile:
    """Unless it must be `exact`, the model's last one serves until its weights have drifted."""
    try:
        tokens = measuring_tokens(model, tokenizer)
    except NoMeasuringTextError:
        if tokenizer is None and (kept := kept_for_any_tokenizer(own)):
            return kept
        raise
    own = own.with_tokens(tokens)
    conditions, weights = (own.adapters, own.tokens, settings_of(model)), Snapshot(model)
    last = None if exact else _last.get(model)
    if last and last.conditions == conditions and last.weights.distance(weights) <= _MOST_DRIFT:
        return last.profile
    profile = tq.find_profile(AUTO, own, lambda: measure_on(model, tokens))
    _last[model] = _Found(conditions, weights, profile)
    return profile
