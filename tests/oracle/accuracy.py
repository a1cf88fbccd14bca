"""The format's two promises as assertions: equal bits, and the accuracy bound."""

import numpy as np

from .attention import attention

FLOAT_FLOOR = 1e-5
HALF_FLOOR = 1e-3

# What the limits of tests are made of.
ROUNDING = 2.0**-24  # the largest relative error of one float32 operation
SIGMAS = 4  # a mean lies so many standard errors from its expectation once in 16,000 seeds


def assert_same_bits(actual, expected):
    """Unlike ==, tells -0 from +0."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    wrong = np.argwhere(actual.view(bits) != expected.view(bits))
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {actual.size} differ; at {at}, {actual[at]} is not {expected[at]}"
        )


def rms(x):
    return float(np.sqrt(np.mean(np.square(x, dtype=np.float64)))) if np.size(x) else 0.0


def assert_accurate(actual, from_decoded, from_original, floor=FLOAT_FLOOR, from_levels=None):
    """`actual` errs by an eighth of what the format causes at most, or by `floor` relative.

    The references are float64 results over the decoded and over the original rows. The bound is
    statistical: give it 64 rows or more. `from_levels` is the result over values that are decoded
    with levels in place of centroids, and adds its own error to the bound.
    """
    assert actual.shape == from_decoded.shape
    error = rms(actual.astype(np.float64) - from_decoded)
    bound = max(rms(from_decoded - from_original) / 8, floor * rms(from_decoded))
    if from_levels is not None:
        bound += rms(from_levels - from_decoded)
    assert error <= bound, f"the error is {error:.3g}, and the bound {bound:.3g}"


def assert_attention_accurate(result, q, original, decoded, *, half_precision=False, **options):
    """Checks an output, or an (output, lse) pair. `original` and `decoded` are (k, v) pairs.

    The log-sum-exp is a weighted mean of the logits' errors, so it is held to their bound.
    """
    output, lse = result if isinstance(result, tuple) else (result, None)
    expected = attention(q, *decoded, **options)
    ideal = attention(q, *original, **options)
    visible = expected.logits > -np.inf
    logits = expected.logits[visible]
    floor = max(FLOAT_FLOOR * np.abs(logits).max(initial=1), HALF_FLOOR if half_precision else 0)

    assert_accurate(output, expected.output, ideal.output, floor)
    assert not output[~visible.any(axis=-1)].any(), "a query that sees nothing must give zeros"
    if lse is None:
        return
    seen = expected.lse > -np.inf
    np.testing.assert_array_equal(lse != -np.inf, seen)
    error = rms(lse[seen] - expected.lse[seen])
    bound = max(
        rms(logits - ideal.logits[visible]) / 8, floor * max(1, half_precision * rms(logits))
    )
    assert error <= bound, f"the log-sum-exp errs by {error:.3g}, and the bound is {bound:.3g}"


def assert_float_attention(output, q, k, v, **options):
    """Attention on floats is held to the floor alone."""
    assert_attention_accurate(np.asarray(output), q, (k, v), (k, v), **options)
