"""Finding a model's profile: one that the user gave, one that was kept, or a new one."""

import numbers
import os
from collections.abc import Callable

from .identity import ModelIdentity
from .kept import kept_or_measured
from .profile import Profile, Shapes

AUTO = "auto"
ProfileChoice = Profile | str | os.PathLike[str] | float


def find_profile(
    choice: ProfileChoice,
    model: ModelIdentity,
    measure: Callable[[], Profile],
    shapes: Shapes | None = None,
) -> Profile:
    """Turns "auto", a size in bits, a file's path or a Profile into a profile for `model`.

    The first two call `measure`, unless this or another process has kept its result in the user's
    cache folder. The others are checked, as by `Profile.check`.
    """
    if is_measured(choice):
        profile = kept_or_measured(model, measure)
        return profile if isinstance(choice, str) else profile.with_bits(choice)  # type: ignore[arg-type]
    if isinstance(choice, str | os.PathLike):
        choice = Profile.load(choice)
    if not isinstance(choice, Profile):
        raise TypeError(
            f'profile must be "auto", a size in bits, a path or a Profile, '
            f"not {type(choice).__name__}"
        )
    choice.check(model, shapes)
    return choice


def is_measured(choice: object) -> bool:
    """Whether it stands for the model's own profile, at some size."""
    if isinstance(choice, str):
        return choice == AUTO
    return isinstance(choice, numbers.Real) and not isinstance(choice, bool)
