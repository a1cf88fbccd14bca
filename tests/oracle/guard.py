"""Observing queries, and choosing a page's balance and the width of its keys from them."""

import numpy as np

from .arithmetic import bf16, clamp, f32, flush, in_order
from .codec import FORMATS
from .pages import require_sealable, seal_tiled

LADDER = ["tq2", "tq3", "tq4", "tq5", "tq6", "tq8"]
ENOUGH_QUERIES = 128


def energy(x):
    return np.where(np.abs(x) < 2.0**-30, f32(0), np.minimum(np.abs(x), f32(2**30)) ** 2)


def attention_scale(scale, dim):
    return 1 / np.sqrt(f32(dim)) if scale is None else f32(scale)


@np.errstate(all="ignore")
def observe_queries(sums, q, scale=None):
    """The [kv_heads, dim] sums after the [q_heads, tokens, dim] queries have joined them."""
    kv_heads, dim = sums.shape
    energies = energy(flush(q.astype(f32)) * attention_scale(scale, dim))
    for token in energies.swapaxes(0, 1):
        sums = sums + in_order(token.reshape(kv_heads, -1, dim).swapaxes(1, 2))[..., 0]
    return sums


def predicted_error(fmt, spread):
    return flush(np.sqrt(f32(FORMATS[fmt].squared_error)) * clamp(spread))[0]


def ordered_sum(x):
    return np.cumsum(x, axis=0)[-1]


def paired(energies, rope, start, dim):
    if rope is None:
        return energies
    turned = energies[start : start + dim if dim else None]
    halves = turned.reshape(2, -1) if rope == "half" else turned.reshape(-1, 2).T
    halves[:] = (halves[0] + halves[1]) / 2
    return energies


@np.errstate(all="ignore")
def energies(k, sums, observed, scale=None, rope=(None, 0, None), means=None):
    """K and Q of docs/format.md, before their floors. `rope` is the pairing, start and dim."""
    k = flush(k.astype(f32)).astype(float)
    average, raw = ordered_sum(k) / 128, ordered_sum(k * k) / 128
    stored = bf16(flush(average.astype(f32))) if means is None else means
    keys = np.maximum(raw - average * average, 0) + (average - stored) ** 2
    queries = sums.astype(float) / max(observed, 1)
    if observed < ENOUGH_QUERIES:
        guess = (1.25 * float(attention_scale(scale, k.shape[-1]))) ** 2
        queries = np.maximum(queries, guess * np.maximum(raw, 1))
    return keys, paired(queries, *rope)


def floored(energy):
    return energy + ordered_sum(energy) / len(energy) * 1e-4


@np.errstate(all="ignore")
def fresh_balance(keys, queries):
    keys, queries = floored(keys), floored(queries)
    best = np.where((keys > 0) & (queries > 0), np.sqrt(np.sqrt(keys / queries)), 1)
    return bf16((best / best.min()).astype(f32))


def spread_under(balance, keys, queries):
    squares = balance.astype(float) ** 2
    gain = np.sqrt(ordered_sum(floored(queries) * squares) / len(balance))
    spread = np.sqrt(ordered_sum(floored(keys) / squares)) * gain
    return flush(f32([min(spread, np.finfo(f32).max)]))


def ladder_from(fmt):
    return [fmt, *LADDER[LADDER.index(fmt.removesuffix("_qjl")) + 1 :]]


def guard(fmt, spread, limit):
    """The first safe format from `fmt` on, or None for exact keys."""
    return next((f for f in ladder_from(fmt) if predicted_error(f, spread) <= f32(limit)), None)


def bits(fmt):
    return 16 if fmt is None else int(fmt[2]) + fmt.endswith("_qjl")


def choose_keys(fmt, limit, previous, keys, queries):
    """The format, the balance and the predicted error of a page's keys."""
    balance = fresh_balance(keys, queries)
    spread = spread_under(balance, keys, queries)
    if previous is not None:
        kept = spread_under(previous, keys, queries)
        narrower = bits(guard(fmt, spread, limit)) < bits(guard(fmt, kept, limit))
        if not (spread < f32(0.9) * kept or narrower):
            balance, spread = previous, kept
    fmt = guard(fmt, spread, limit)
    return (
        (fmt, balance, float(predicted_error(fmt, spread))) if fmt in FORMATS else (None, None, 0.0)
    )


def seal_page(
    k,
    v,
    keys="tq3",
    values="tq3",
    *,
    condition_keys=True,
    max_logit_error=0.4,
    query_sums=None,
    observed=0,
    scale=None,
    rope=None,
    rope_dim=None,
    rope_start=0,
    **rotation,
):
    """k and v are [PAGE_TOKENS, dim], and query_sums is [dim]."""
    if keys not in FORMATS or not condition_keys:
        return seal_tiled(k, v, keys, values, centred=condition_keys, **rotation)
    require_sealable(k, v)
    sums = query_sums if observed else np.zeros(k.shape[1], f32)
    limit = np.inf if max_logit_error is None else max_logit_error
    measured = energies(k, sums, observed, scale, (rope, rope_start, rope_dim))
    keys, balance, error = choose_keys(keys, limit, None, *measured)
    page = seal_tiled(k, v, keys or k.dtype.name, values, balance, **rotation)
    return page._replace(logit_error=error)
