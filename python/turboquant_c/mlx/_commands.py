"""mlx-lm's own commands, run with the switch on for each model that they load."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import mlx_lm

from ._routing import UnsupportedError
from ._switch import Switch, enable

# mlx-lm would silently ignore these on a cache that is not its own.
_STOCK_CACHE_FLAGS = {
    "kv_bits": "--kv-bits quantizes mlx-lm's own cache: use --bits for this one",
    "max_kv_size": "--max-kv-size limits mlx-lm's own cache, and this one keeps every token",
}


def run(command: str, program: str, flags: Sequence[str], options: dict[str, Any]) -> None:
    name, hooks = _COMMANDS[command]
    module = importlib.import_module(f"mlx_lm.{name}")
    with patch.object(sys, "argv", [program, *flags]):
        if hasattr(module, "setup_arg_parser"):
            _check_flags(module.setup_arg_parser().parse_args())
        with ExitStack() as patched:
            try:
                patched.enter_context(patch.multiple(module, **hooks(module, options)))
            except (AttributeError, ImportError) as error:
                release = f"mlx-lm {mlx_lm.__version__}, whose {name} has changed"
                raise UnsupportedError(f"{release} ({error})") from error
            module.main()


def _check_flags(arguments: object) -> None:
    for name, reason in _STOCK_CACHE_FLAGS.items():
        if getattr(arguments, name, None) is not None:
            raise ValueError(reason)


def _generate_hooks(module: Any, options: dict[str, Any]) -> dict[str, Any]:
    """A draft model keeps its stock cache."""
    stock_generate = module.generate

    def generate(model: Any, tokenizer: Any, *arguments: Any, **keywords: Any) -> Any:
        with enable(model, tokenizer, **options) as switch:
            if keywords["prompt_cache"] is not None:
                switch.adopt(keywords["prompt_cache"])
            return stock_generate(model, tokenizer, *arguments, **keywords)

    return {"generate": generate}


def _loading_hooks(module: Any, options: dict[str, Any]) -> dict[str, Any]:
    def enabling(stock_load: Any) -> Any:
        def load(*arguments: Any, **keywords: Any) -> Any:
            model, tokenizer = stock_load(*arguments, **keywords)
            enable(model, tokenizer, **options)
            return model, tokenizer

        return load

    names = ["load", "sharded_load"] if hasattr(module, "sharded_load") else ["load"]
    return {name: enabling(getattr(module, name)) for name in names}


def _cache_prompt_hooks(module: Any, options: dict[str, Any]) -> dict[str, Any]:
    return _loading_hooks(module, options) | {"save_prompt_cache": Switch.save_prompt_cache}


def _serve_hooks(module: Any, options: dict[str, Any]) -> dict[str, Any]:
    from . import _server

    return _server.hooks(options, _check_flags)


_COMMANDS = {
    "generate": ("generate", _generate_hooks),
    "chat": ("chat", _loading_hooks),
    "serve": ("server", _serve_hooks),
    "cache-prompt": ("cache_prompt", _cache_prompt_hooks),
}
