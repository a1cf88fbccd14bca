"""Keeps the names that pickles hold independent of the package's layout."""

import sys
from collections.abc import Iterable
from types import ModuleType

# Pickles of the first release name the private module in which each public object was defined.
_FIRST_MODULES = (
    *("_attention", "_batch", "_cache", "_cache_options", "_codec", "_context", "_device"),
    *("_formats", "_installation", "_library", "_pages"),
)


def alias_first_modules(public: dict[str, object]) -> None:
    for name in _FIRST_MODULES:
        module = ModuleType(f"{__package__}.{name}")
        vars(module).update(public)
        sys.modules[module.__name__] = module


def publish(objects: Iterable[object]) -> None:
    """New pickles, and tracebacks, then say `turboquant_c.KVCache`, wherever it is defined."""
    for public in filter(callable, objects):
        public.__module__ = __package__
