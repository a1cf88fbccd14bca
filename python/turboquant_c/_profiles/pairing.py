"""Which channels of a key RoPE turns into each other, from keys that it has turned.

A half turn negates the channels that RoPE touches, and a quarter turn moves each into its partner.
"""

from typing import Any, NamedTuple

import numpy as np

from .._arrays.views import Array

# Partners correlate perfectly, but for rounding and a norm that follows RoPE.
_LEAST_CORRELATION = 0.9


class Pairing(NamedTuple):
    """RoPE turns `dim` channels from `start` on."""

    style: str  # "half" or "interleaved"
    dim: int
    start: int = 0

    @property
    def options(self) -> dict[str, Any]:
        """As `KVCache` takes it."""
        return {"rope": self.style, "rope_dim": self.dim, "rope_start": self.start}


def pairing_in(unturned: Array, quarter: Array, half: Array) -> Pairing | None:
    """Each is the same keys under that turn: float32 [heads, rows, dim], in ordinary memory."""
    unturned, quarter, half = map(np.asarray, (unturned, quarter, half))
    turned = np.flatnonzero((unturned * half).sum(axis=(0, 1)) < 0)
    if not len(turned):
        return None
    # A channel that is always 0 shows no sign, but whole pairs start at even channels.
    start, end = int(turned[0]) // 2 * 2, int(turned[-1]) // 2 * 2 + 2
    if end > unturned.shape[-1]:
        return None
    before, after = (_standardized(keys[..., start:end]) for keys in (unturned, quarter))
    channels = np.arange(end - start)
    partners = {"half": np.roll(channels, len(channels) // 2), "interleaved": channels ^ 1}
    correlations = {
        style: float(np.median(abs((before[..., order] * after).sum(axis=1))))
        for style, order in partners.items()
    }
    style = max(correlations, key=correlations.__getitem__)
    return Pairing(style, end - start, start) if correlations[style] > _LEAST_CORRELATION else None


def _standardized(keys: Array) -> Array:
    """Each channel has a mean of 0 and a length of 1 over the rows, or is all zeros."""
    centred = keys - keys.mean(axis=1, keepdims=True)
    return centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-12)


def pairing_of_shift(unturned: Array, turned: Array) -> Pairing | None:
    """Each is float32 [rows, dim]: keys at position 0, and the same keys at various others.

    What the square of one channel gains in a turn, that of its partner loses.
    """
    unturned, turned = map(np.asarray, (unturned, turned))
    moved = np.flatnonzero((unturned != turned).any(axis=0))
    if not len(moved):
        return None
    start, end = int(moved[0]) // 2 * 2, int(moved[-1]) // 2 * 2 + 2
    gains = _standardized((turned**2 - unturned**2)[None, :, start:])[0]
    correlations = gains[:, 0] @ gains
    partner = int(correlations.argmin())
    pairing = Pairing("interleaved", end - start, start)
    if partner != 1:
        pairing = Pairing("half", 2 * partner, start)
    fits = start + pairing.dim <= unturned.shape[-1]
    return pairing if fits and -correlations[partner] > _LEAST_CORRELATION else None
