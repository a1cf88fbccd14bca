"""What a cache's `profile` argument stands for, at the time that it is needed."""

import os
import warnings
import weakref
from contextlib import suppress
from typing import Any

from transformers import PreTrainedModel

import turboquant_c as tq

from ..._profiles.finding import AUTO, ProfileChoice, is_measured
from ..._profiles.limit import LimitWatch
from .._model.adapters import differs_by_row
from .._support import ATTENTION_KINDS, check_model, layer_specs
from .automatic import own_profile
from .identity import identity, identity_at_a_glance
from .measuring import measure_profile
from .tokens import NoMeasuringTextError, check_tokenizer, measuring_tokens

_NARROWEST_CODES = 2  # bits, so that no model's profile is this small

_watches: "weakref.WeakKeyDictionary[PreTrainedModel, tuple[tq.Profile, LimitWatch]]"
_watches = weakref.WeakKeyDictionary()


class Source:
    """The model's own profile follows its weights and adapters, and any other is checked by them.

    A `lazy` one is measured when a sequence is about to seal its first page. If an `optional` one
    cannot be measured, the cache does without.
    """

    def __init__(
        self,
        choice: ProfileChoice,
        tokenizer: Any = None,
        *,
        lazy: bool = False,
        optional: bool = False,
    ) -> None:
        check_tokenizer(tokenizer)
        self.automatic = is_measured(choice)
        if not self.automatic and isinstance(choice, str | os.PathLike):
            choice = tq.Profile.load(choice)
        self.choice, self.optional, self._tokenizer = choice, optional, tokenizer
        self.lazy = lazy and self.automatic
        if self.lazy and not isinstance(choice, str):  # an impossible size does not wait
            self.lazy = float(choice) > _NARROWEST_CODES  # type: ignore[arg-type]
        self._found: tuple[tq.ModelIdentity, tq.Profile | None] | None = None

    def remember(self, model: PreTrainedModel, profile: tq.Profile) -> None:
        """For a profile that is known to be the one for the model as it is now."""
        self._found = identity_at_a_glance(model), profile

    def find(self, model: PreTrainedModel, *, exact: bool = False) -> tq.Profile | None:
        """An `exact` one was measured on these very weights, and so passes as a given one."""
        if self.automatic and differs_by_row(model):
            return _without("the adapters differ from one sequence to the next")
        own, found = (identity if exact else identity_at_a_glance)(model), self._found
        if found is None or found[0] != own:
            profile = self._own(model, own, exact) if self.automatic else self._given(model, own)
            found = self._found = own, profile
        return found[1]

    def limit_watch(self, model: PreTrainedModel, profile: tq.Profile) -> LimitWatch:
        """The caches of a model share one, so that they warn once between them."""
        watched, watch = _watches.get(model) or (profile, LimitWatch())
        if watched is not profile and watched != profile:
            watch = LimitWatch()
        _watches[model] = profile, watch
        return watch

    def _own(self, model: PreTrainedModel, own: tq.ModelIdentity, exact: bool) -> tq.Profile | None:
        try:
            profile = own_profile(model, own, self._tokenizer, exact=exact)
        except NoMeasuringTextError as error:
            if not self.optional:
                raise
            return _without(str(error))
        return profile if isinstance(self.choice, str) else profile.with_bits(self.choice)  # type: ignore[arg-type]

    def _given(self, model: PreTrainedModel, own: tq.ModelIdentity) -> tq.Profile:
        if self._tokenizer is not None:
            with suppress(NoMeasuringTextError):
                own = own.with_tokens(measuring_tokens(model, self._tokenizer))
        shapes = None if self._is_measured_on(own) else _shapes(model)
        return tq.find_profile(self.choice, own, lambda: measure_profile(model), shapes)

    def _is_measured_on(self, own: tq.ModelIdentity) -> bool:
        """Then its layers are right, even where the model runs others than its config lists."""
        theirs = self.choice.model if isinstance(self.choice, tq.Profile) else own
        same_weights = bool(own.weights) and theirs.weights == own.weights
        return same_weights or theirs.fingerprint == own.fingerprint


def find_profile(
    model: PreTrainedModel, choice: ProfileChoice = AUTO, tokenizer: Any = None
) -> tq.Profile:
    """The profile that `choice` stands for, as in `TurboQuantCache(model, profile=choice)`.

    "auto" or a size in bits is measured once, and kept. A path or a Profile is checked.
    """
    check_model(model)
    profile = Source(choice, tokenizer).find(model, exact=True)
    if profile is None:
        raise ValueError("no profile fits adapters that differ from one sequence to the next")
    return profile


def _shapes(model: PreTrainedModel) -> dict[int, None]:
    """Each layer's own are compared when it first runs."""
    specs = enumerate(layer_specs(model.config))
    return {index: None for index, spec in specs if spec.kind in ATTENTION_KINDS}


def _without(reason: str) -> tq.Profile | None:
    warnings.warn(f"the cache uses tq3 and its guard, not a profile: {reason}", stacklevel=2)
    return None
