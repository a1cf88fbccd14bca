"""How far a sequence goes back when its end is dropped.

Widths are chosen for a cache whose newest tokens are exact, and after a cut into sealed pages they
are not. So an adapter goes back to where a cache that was never cut would end its pages, and has
the model read the rest again.
"""

from collections.abc import Iterable

from .cache import KVCache


def resume_length(layers: Iterable[KVCache], length: int) -> int:
    """The tokens of one sequence to keep in all its layers, in order to go on from `length`.

    That is `length` if no layer has sealed too much. Otherwise it is less than a hot window and a
    page short of it, or below `min_tokens` just the sink tokens. Ask once for each cut: the caches
    are short of exact tokens again until they have read up to `length`.
    """
    return min((layer.resume_length(length) for layer in layers), default=length)
