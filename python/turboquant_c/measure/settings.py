"""Cache settings as the command line spells them: a way to compress, then [,OPTION=VALUE...]."""

import json
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import turboquant_c as tq

from .._native.formats import FORMATS
from .._profiles.finding import AUTO, ProfileChoice, is_measured
from .rivals import RIVALS, Rival

CONTROL = "control"
# Every token in blocks as soon as its page is full, and nothing done for the keys.
_PLAIN = {"hot_window": 0, "sink_tokens": 0, "min_tokens": 0, "condition_keys": False}
_OPTIONS = {
    "hot_window": (int,),
    "min_tokens": (int,),
    "sink_tokens": (int,),
    "window_dtype": (str,),
    "condition_keys": (bool,),
    "max_logit_error": (int, float, type(None)),
}
_DECIDED_BY_A_PROFILE = {"condition_keys", "max_logit_error"}


@dataclass(frozen=True)
class Setting:
    name: str
    options: dict[str, Any] | None  # the cache's, or None for a rival
    profile: str | float | None = None  # as given: "auto", a size in bits or a path
    rival: Rival | None = None

    @classmethod
    def parse(cls, text: str) -> "Setting":
        """Reads such as `auto`, `3.5`, `my.tqp`, `tq4/tq3,hot_window=128` or `q4_0,window`."""
        way, assignments = _split(text)
        if way in RIVALS:
            if assignments not in ([], ["window"]):
                raise ValueError(f"setting {text}: {way} is simulated, and takes only ,window")
            rival = RIVALS[way].with_our_window() if assignments else RIVALS[way]
            return cls(",".join([way, *assignments]), None, rival=rival)
        try:
            return cls(text, *_options_and_profile(way, assignments))
        except ValueError as error:
            raise ValueError(f"setting {text}: {error}") from None

    @classmethod
    def control(cls, context: int) -> "Setting":
        """Our cache with nothing sealed, which differs from the stock one by rounding alone."""
        return cls(CONTROL, {"min_tokens": context + 1})

    def with_defaults(self, **defaults: Any) -> "Setting":
        return self if self.options is None else replace(self, options=defaults | self.options)

    @property
    def as_given(self) -> dict[str, Any] | None:
        """The options, fit for JSON."""
        if self.options is None or self.profile is None:
            return self.options
        return self.options | {"profile": self.profile}


def with_profiles(
    settings: Sequence[Setting], find: Callable[[ProfileChoice], tq.Profile]
) -> list[Setting]:
    """Gives each setting that names a profile the option `profile`."""

    def completed(setting: Setting) -> Setting:
        if (choice := setting.profile) is None:
            return setting
        profile = find(AUTO).with_bits(choice) if isinstance(choice, float) else find(choice)
        return setting.with_defaults(profile=profile)

    return [completed(setting) for setting in settings]


def sizes_around(profile: tq.Profile) -> list[Setting]:
    """Other sizes of a model's profile, which with its own trace a curve."""
    sizes = (
        profile.with_tolerance(profile.tolerance * x).bits_per_value for x in (8, 1 / 8, 1 / 64)
    )
    others = (bits for bits in sizes if bits != profile.bits_per_value)
    names = dict.fromkeys(f"{math.ceil(100 * bits) / 100:.2f}" for bits in others)
    return [Setting.parse(name) for name in names]


def _split(text: str) -> tuple[str, list[str]]:
    """A file's name may hold commas and spaces."""
    parts = text.split(",")
    ends = (end for end in range(len(parts), 0, -1) if os.path.isfile(",".join(parts[:end])))
    end = next(ends, 0)
    way = ",".join(parts[:end]) if end else parts[0].strip()
    return way, [part.strip() for part in parts[max(end, 1) :]]


def _options_and_profile(
    way: str, assignments: list[str]
) -> tuple[dict[str, Any], str | float | None]:
    keys, _, values = way.partition("/")
    has_formats = keys in FORMATS
    options: dict[str, Any] = {"keys": keys, "values": values or keys} if has_formats else {}
    profile = None if has_formats else _profile_choice(way)
    for assignment in assignments:
        options |= _PLAIN if assignment == "plain" else _option(assignment)
    if profile is not None and _DECIDED_BY_A_PROFILE.intersection(options):
        raise ValueError("a profile takes none of plain, condition_keys and max_logit_error")
    tq.KVCache(kv_heads=1, head_dim=64, **options)
    return options, profile


def _profile_choice(way: str) -> str | float:
    if re.fullmatch(r"\d+\.?\d*", way):
        return float(way)
    if is_measured(way):
        return way
    if not os.path.exists(way):
        formats = ", ".join([*tq.formats(), *RIVALS])
        raise ValueError(f"it is not auto, a size in bits, a file that exists, or one of {formats}")
    tq.Profile.load(way)  # so that a bad file does not wait for the model to load
    return way


def _option(assignment: str) -> dict[str, Any]:
    name, _, spelling = (part.strip() for part in assignment.partition("="))
    if name not in _OPTIONS:
        raise ValueError(f"unknown option {name!r}; there are plain, {', '.join(_OPTIONS)}")
    try:
        value = json.loads(spelling.lower().replace("none", "null"))
    except ValueError:
        value = spelling
    if type(value) not in _OPTIONS[name]:
        raise ValueError(f"{name} cannot be {spelling!r}")
    return {name: value}
