"""One switch that gives a model compressed caches wherever mlx-lm would make its own."""

import os
import weakref
from typing import Any

import mlx.nn as nn
import mlx_lm
from mlx_lm.models import cache as stock

import turboquant_c as tq

from .._kv_cache.files import replacing
from .._native.arguments import flag, real
from .._profiles.finding import AUTO, ProfileChoice
from .._profiles.identity import is_same_fingerprint
from .._profiles.limit import LimitWatch
from . import _routing
from ._cache import TurboQuantCache
from ._calls import watched
from ._files import Sink
from ._layers import cache_with, layer_specs, parts_of
from ._measuring import find_profile
from ._release import check_release

_FIXED_WIDTH_OPTIONS = ("keys", "values", "condition_keys", "max_logit_error")
_OPTIONS = (
    *_FIXED_WIDTH_OPTIONS,
    *("hot_window", "min_tokens", "sink_tokens", "window_dtype", "rotation", "seed"),
    *("backend", "threads", "lend"),
)
_on: "weakref.WeakSet[Switch]" = weakref.WeakSet()


class Switch:
    """What `enable` returns. As a context manager, it is on until the block ends."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        choice: ProfileChoice | None,
        options: dict[str, Any],
    ) -> None:
        self._options, self._lend = dict(options), options.get("lend")
        if self._options.pop("lend", None) is not None:
            flag(self._lend, "lend")
        tq.KVCache(1, 64, **self._options)  # so that a mistake does not wait for a profile
        self._model, self._tokenizer, self._choice = model, tokenizer, choice
        self._placement = options.get("backend"), options.get("threads")
        self._fit_model()
        self.stock_make_cache = getattr(model, "make_cache", None)
        self._shadowed = vars(model).get("make_cache")  # not the class's, but the model's own
        model.make_cache = self.make_cache
        _on.add(self)

    def _fit_model(self) -> None:
        model, specs = self._model, layer_specs(self._model)
        fingerprint, profile = self._present_fingerprint(), None
        if self._choice is not None:
            profile = find_profile(model, self._tokenizer, self._choice, specs, fingerprint)
        self._empty = {
            layer: tq.KVCache(
                **{"window_dtype": spec.dtype} | spec.options | self._options,
                profile=profile.layers[layer] if profile else None,
            )
            for layer, spec in specs.items()
        }
        self._specs, self._fingerprint = specs, fingerprint
        self.profile: tq.Profile | None = profile
        watched(model).limit = LimitWatch()

    def _present_fingerprint(self) -> str:
        return watched(self._model).weights.fingerprint(self._model)

    def make_cache(self) -> list[Any]:
        """An empty prompt cache for the model, as it is now."""
        if self._present_fingerprint() != self._fingerprint:
            self._fit_model()

        def replace(layer: int, _: object) -> TurboQuantCache:
            row, shared = self._empty[layer].fork(), self._specs[layer].shared
            return TurboQuantCache([row], self._fingerprint, shared, self._lend)

        return cache_with(self._model, replace)

    def disable(self) -> None:
        """Leaves the model as `enable` found it, unless a later switch is on top of this one.

        Caches that were made meanwhile keep working.
        """
        _on.discard(self)
        watched(self._model).weights.forget()
        attributes = vars(self._model)
        while isinstance(top := _owner(attributes.get("make_cache")), Switch) and top not in _on:
            del attributes["make_cache"]
            attributes.update({"make_cache": top._shadowed} if top._shadowed else {})
        _release_attention()

    def __enter__(self) -> "Switch":
        return self

    def __exit__(self, *_: object) -> None:
        self.disable()

    @staticmethod
    def save_prompt_cache(
        path: str | os.PathLike[str], cache: list[Any], metadata: dict[str, str] | None = None
    ) -> None:
        """As mlx-lm's, but after a full disk or a kill, the old file is whole."""
        with replacing(path) as file:
            stock.save_prompt_cache(Sink(file), cache, metadata)

    def load_prompt_cache(self, path: str | os.PathLike[str], return_metadata: bool = False) -> Any:
        """As mlx-lm's, followed by `adopt`."""
        try:
            cache, metadata = stock.load_prompt_cache(os.fspath(path), return_metadata=True)
        except (RuntimeError, ValueError, LookupError, TypeError) as error:
            os.stat(path)  # a missing file is an OSError
            message = f"{os.fspath(path)} is not a whole prompt cache of mlx-lm: {error}"
            raise tq.CacheFileError(message) from error
        self.adopt(cache)
        return (cache, metadata) if return_metadata else cache

    def adopt(self, cache: list[Any]) -> None:
        """Checks that a loaded cache is this model's, and moves it to the switch's back end."""
        layers = [part for _, part in parts_of(cache) if isinstance(part, TurboQuantCache)]
        if not layers:
            raise ValueError("the prompt cache is not compressed: make it with the switch on")
        own = self._present_fingerprint()
        if not all(is_same_fingerprint(layer.model, own) for layer in layers):
            raise ValueError("the prompt cache is for a model with other weights or settings")
        for layer in layers:
            layer.lend = self._lend
            if any(self._placement):
                saved = (row.to_bytes() for row in layer.kv_caches)
                layer.kv_caches = [tq.KVCache.from_bytes(x, *self._placement) for x in saved]


def _owner(method: object) -> object:
    return getattr(method, "__self__", None)


def _release_attention() -> None:
    if not _on:
        _routing.uninstall()


def enable(
    model: nn.Module,
    tokenizer: Any = None,
    *,
    bits: float | None = None,
    profile: ProfileChoice | None = AUTO,
    **options: Any,
) -> Switch:
    """From now on, every cache that mlx-lm makes for `model` is compressed.

    Widths come from the model's own profile, at a size of `bits` if that is given, or from another
    `profile`. With `profile=None`, `keys=` or `values=`, they are fixed and widened by the guard.
    The `options` are those of `KVCache` that the model does not decide, and `lend`: whether
    prompts go to MLX's own attention, as by default they do on a GPU.
    """
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(f"unknown option {unknown[0]!r}; the options are {', '.join(_OPTIONS)}")
    chosen = [name for name in options if name in _FIXED_WIDTH_OPTIONS][:1]
    if chosen and profile in (AUTO, None):
        profile = None
    elif profile != AUTO:
        chosen.append("profile")
    if bits is not None:
        profile = real(bits, "bits")
        chosen.append("bits")
    if len(chosen) > 1:
        raise ValueError(f"give {chosen[0]} or {chosen[1]}, not both: each decides the widths")
    try:
        check_release(mlx_lm.__version__, Switch)
        return Switch(model, tokenizer, profile, options)
    except BaseException:
        _release_attention()
        raise
