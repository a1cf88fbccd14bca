"""A host chooses kernels by the padded count of tokens, and they meet the real one."""

import numpy as np
import pytest

from oracle import assert_same_bits
from paged_engine import Engine, make_profile

# After so many query rows of a KV head, some back end changes kernels. CUDA's fast ones do at 4 and
# 48, its general ones at 24, and Metal's at 1, 4, 8 and 16.
THRESHOLDS = 1, 4, 8, 16, 24, 48
OF_REQUESTS = "starts", "lengths", "page_table", "window_table"


def padded_step(engine, counts, tokens, dtype="float16", before=0):
    """Every row of the output starts as NaN. `before` rows of the padding come first."""
    real = sum(counts.values())
    *rows, batch = engine.plan(counts, padding=tokens - real)
    q, k, v = (np.roll(x, before, 0) for x in rows)
    out = np.full((*q.shape[:2], engine.profile.value_dim), np.nan, np.float32)
    engine.layer.step(q.astype(dtype), k, v, batch._replace(starts=batch.starts + before), out=out)
    out = np.roll(out, -before, 0)
    engine.collect(counts, out)
    assert_same_bits(out[real:], np.zeros_like(out[real:]))


def start(rng, backend, dim, group, prompts):
    engine = Engine(rng, backend, make_profile(rng, [("tq4", "tq3")], dim), group, hot_window=0)
    requests = [engine.request() for _ in prompts]
    for request in requests:
        request.q = request.q.astype("e").astype("f")
    engine.append(dict(zip(requests, prompts, strict=True)))
    return engine, requests


@pytest.mark.parametrize(("dim", "group"), [(64, 1), (128, 4), (64, 16), (40, 4)])
def test_a_lone_request_on_either_side_of_each_threshold(rng, backend, gpu, dim, group):
    engine, (request,) = start(rng, backend, dim, group, [130])
    for most in sorted({rows // group for rows in THRESHOLDS} - {0}):
        for real, padded in (most - 1, most), (most, most + 1), (most + 1, most + 2):
            padded_step(engine, {request: real}, padded)
    padded_step(engine, {request: 1}, 64)
    engine.assert_outputs([request], gpu)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_requests_on_either_side_of_a_threshold_in_one_batch(rng, backend, gpu, dtype):
    engine, requests = start(rng, backend, 64, 4, [130, 0, 20])
    for sizes, tokens in (
        ((1, 0, 1), 3),
        ((1, 1, 1), 4),
        ((0, 13, 0), 14),  # idle requests hide how long the other is
        ((12, 1, 1), 15),
        ((1, 1, 1), 16),
        ((12, 0, 13), 32),
        ((0, 0, 0), 32),
    ):
        padded_step(engine, dict(zip(requests, sizes, strict=True)), tokens, dtype)
    engine.assert_outputs(requests, gpu)


@pytest.mark.parametrize("dim", [64, 200])
def test_padding_before_the_first_request(rng, backend, gpu, dim):
    engine, (request,) = start(rng, backend, dim, 8, [130])
    padded_step(engine, {request: 1}, 4, before=2)
    padded_step(engine, {request: 8}, 11, before=3)
    engine.assert_outputs([request], gpu)


@pytest.mark.parametrize("tokens", [2, 40])
def test_a_batch_of_no_requests(rng, backend, tokens):
    engine = Engine(rng, backend)
    q, k, v, batch = engine.plan({engine.request(): 0}, padding=tokens)
    none = {name: getattr(batch, name)[:-1] for name in OF_REQUESTS}
    out = np.full(q.shape, np.nan, np.float32)
    engine.layer.step(q.astype("e"), k, v, batch._replace(**none), out=out)
    assert_same_bits(out, np.zeros_like(out))
