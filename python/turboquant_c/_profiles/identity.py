"""Which model a profile is for, in terms that every engine can work out."""

from __future__ import annotations

import hashlib
import json
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from .._arrays.views import Array
from .._native.library import lib, text
from .settings import attention_settings
from .weights import log_scale, summarize

_NAME_CHARACTERS = 200  # the end of a long path says the most
_TOLERANCE = 0.01  # relative: more than a cast changes, and less than would change a width
_ALWAYS_WRITTEN = ("name", "weights", "adapters", "fingerprint")

Numbers = tuple[tuple[str, float], ...]


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class ModelIdentity:
    """A model, as far as its engine can tell. An empty field is unknown. `of` fills them in."""

    name: str  # for messages
    weights: str = ""  # of the signs of attention's matrices: the same in every engine and dtype
    adapters: str = ""  # any digest of the adapters that act; empty if none does
    fingerprint: str = ""  # the engine's own, of all that shapes the keys and queries
    scales: Numbers = ()  # the logarithms of the weights' sizes, which their signs do not show
    settings: Numbers = ()  # those of the config that shape keys and logits
    tokens: str = ""  # of the measuring text, and of the ids that the tokenizer makes of it

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name[-_NAME_CHARACTERS:])

    def __str__(self) -> str:
        return self.name or "a model with no name"

    @classmethod
    def of(
        cls,
        name: str,
        attention: Iterable[Iterable[Array]] = (),
        *,
        norms: Mapping[str, Iterable[Array]] | None = None,
        config: Mapping[str, Any] | None = None,
        adapters: str = "",
        fingerprint: str = "",
    ) -> ModelIdentity:
        """Reads the weights where they are, in numpy, torch or MLX.

        `attention` has the query, key, value and output matrices of each attention layer of the
        text decoder, in any order, fused or not, and without adapters. `norms` has the decoder's
        norms' weights under the engine's name, since engines store them differently. `config` is
        the decoder's, with the names of a config.json.
        """
        sign_bits, scales = summarize(attention)
        for engine, vectors in (norms or {}).items() if sign_bits else ():
            scales[f"norms in {engine}"] = sum(map(log_scale, vectors))
        return cls(
            name,
            cls.digest(sign_bits) if sign_bits else "",
            adapters,
            fingerprint,
            _finite({part: round(scale, 3) for part, scale in scales.items()}),
            _finite(attention_settings(config or {})),
        )

    def with_tokens(self, tokens: Sequence[int]) -> ModelIdentity:
        """With the `measuring_tokens` of its tokenizer."""
        source = digest_of(text(lib.tq_profile_text()))[:8]
        return replace(self, tokens=f"{source}:{digest_of(list(map(int, tokens)))}")

    @staticmethod
    def digest(sign_bits: Iterable[int]) -> str:
        """For `weights`, from the count of set sign bits in each attention layer's matrices.

        No cast changes a sign bit, and no fusing, transposing or renaming changes their count.
        """
        return digest_of(sorted(map(int, sign_bits)))


def _finite(numbers: Mapping[str, float]) -> Numbers:
    return tuple(sorted((name, float(x)) for name, x in numbers.items() if math.isfinite(x)))


def to_text(model: ModelIdentity) -> bytes:
    known = {name: x for name, x in asdict(model).items() if x or name in _ALWAYS_WRITTEN}
    return json.dumps(known).encode()


def from_text(text: str) -> ModelIdentity:
    """What a C program wrote in some other form is a name."""
    try:
        found = json.loads(text)
        known: dict[str, Any] = {x: "" + found.get(x, "") for x in (*_ALWAYS_WRITTEN, "tokens")}
        known |= {x: _finite(dict(found.get(x, ()))) for x in ("scales", "settings")}
        return ModelIdentity(**known)
    except (ValueError, TypeError, AttributeError, RecursionError, OverflowError):
        return ModelIdentity(text)


def check_same(measured: ModelIdentity, model: ModelIdentity) -> None:
    if reason := _difference(measured, model):
        raise ValueError(f"the profile is for another model ({measured}): {reason}")
    if not ((measured.weights and model.weights) or _is_surely_same(measured, model)):
        warnings.warn(
            f"the profile is for {measured}, whose weights cannot be compared with those of "
            f"{model}: only its shapes and settings are checked",
            stacklevel=2,
        )


def _difference(measured: ModelIdentity, model: ModelIdentity) -> str | None:
    """Only what both know is compared."""
    if measured.adapters != model.adapters:
        return "other adapters were active"
    if measured.weights and model.weights and measured.weights != model.weights:
        return "its weights differ"
    if any(abs(was - now) > _TOLERANCE for _, was, now in _paired(measured.scales, model.scales)):
        return "its weights differ in scale"
    for name, was, now in _paired(measured.settings, model.settings):
        if not math.isclose(was, now, rel_tol=_TOLERANCE):
            return f"its {name} was {was:g}, not {now:g}"
    (source, _, ids), (own_source, _, own_ids) = (
        x.tokens.partition(":") for x in (measured, model)
    )
    if source == own_source and ids != own_ids:
        return "it was measured with another tokenizer or context"
    return None


def _paired(one: Numbers, other: Numbers) -> list[tuple[str, float, float]]:
    others = dict(other)
    return [(name, x, others[name]) for name, x in one if name in others]


def is_same_fingerprint(stored: str, own: str) -> bool:
    """A later release may have added to it, after a colon."""
    return stored in (own, own.partition(":")[0])


def _is_surely_same(one: ModelIdentity, other: ModelIdentity) -> bool:
    if one.fingerprint and other.fingerprint:
        return is_same_fingerprint(one.fingerprint, other.fingerprint)
    return one.name == other.name
