"""Bad tables, lengths and values are named, and never followed."""

import numpy as np
import pytest

import turboquant_c as tq
from paged_engine import ENTRIES, PAGE, Engine, make_profile


@pytest.fixture
def engine(rng, backend):
    return Engine(rng, backend, blocks=6)


@pytest.fixture
def step(engine):
    """The second request's step seals page 1 from window entries 1 and 2, and reads page 0."""
    first, second = engine.request(), engine.request()
    engine.append({second: 387})
    return engine.plan({first: 1, second: 2})


@pytest.mark.parametrize(
    ("table", "entry", "block"),
    [
        ("page_table", 0, -1),  # the sinks
        ("page_table", 2, 6),  # a page that is read
        ("page_table", 3, 2**31 - 1),  # the page that is sealed
        ("window_table", 1, -(2**31)),  # its rows
        ("window_table", 3, 6),  # the new tokens
    ],
)
def test_a_block_outside_its_pool(engine, step, table, entry, block):
    getattr(step[3], table)[1, entry] = block
    with pytest.raises(ValueError, match=f"table entry {entry} of request 1 is not a block"):
        engine.layer.step(*step)


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("lengths", 1, 1),
        ("lengths", 1, -5),
        ("lengths", 1, ENTRIES * PAGE + 1),
        ("starts", 2, 4),
        ("starts", 2, 0),
    ],
)
def test_a_request_outside_its_batch_or_table(engine, step, name, index, value):
    getattr(step[3], name)[index] = value
    with pytest.raises(ValueError, match="request 1 has rows outside the batch"):
        engine.layer.step(*step)


@pytest.mark.parametrize(
    ("side", "value", "message"),
    [
        (0, np.nan, "query row .* of head 1 holds NaN"),
        (1, np.inf, "key row .* of head 1 holds NaN or infinity"),
        (2, 1e5, "value row .* of head 1 is too large"),
    ],
)
def test_a_bad_value(engine, step, side, value, message):
    step[side][2, 1, 5] = value
    with pytest.raises(ValueError, match=message):
        engine.layer.step(*step)


def read_only(x):
    return np.broadcast_to(x, x.shape)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("lengths", lambda x: x.astype(np.int64), TypeError, "lengths must hold int32, not int64"),
        ("starts", lambda x: x[:-1], ValueError, r"starts must have shape \[3\]"),
        ("page_table", lambda x: x[:1], ValueError, r"page_table must have shape \[2, entries\]"),
        ("window_table", lambda x: x[:, ::2], ValueError, "window_table must be contiguous"),
        ("window_table", lambda x: x[::-1], ValueError, "window.table_stride"),
        ("pages", lambda x: x[:, :-1], ValueError, r"pages must have blocks of \d+ bytes"),
        ("pages", lambda x: np.pad(x, [(0, 0), (0, 8)]), ValueError, "a multiple of 16"),
        ("window", lambda x: x[:0], ValueError, r"window\."),
        ("window", read_only, ValueError, "window must be an array that can be written"),
        ("scratch", lambda _: np.empty(64, np.uint8), ValueError, "scratch"),
        ("fault", lambda _: np.zeros(1, np.int64), ValueError, "fault must be on the GPU"),
    ],
)
def test_a_batch_of_the_wrong_form(rng, name, change, error, message):
    engine = Engine(rng, None, blocks=2)
    *rows, batch = engine.plan({engine.request(): 2, engine.request(): 1})
    with pytest.raises(error, match=message):
        engine.layer.step(*rows, batch._replace(**{name: change(getattr(batch, name))}))


def test_rows_of_the_wrong_shape(rng):
    engine = Engine(rng, None, blocks=1, sink_logits=[0.0] * 4)
    q, k, v, batch = engine.plan({engine.request(): 3})
    with pytest.raises(ValueError, match=r"k must have shape \(3, 2, 64\) as \[tokens, heads"):
        engine.layer.step(q, k.swapaxes(0, 1), v, batch)
    with pytest.raises(ValueError, match=r"v must have shape \[tokens, heads, dim\]"):
        engine.layer.append(k, v[0], batch)
    with pytest.raises(ValueError, match="multiple of kv_heads"):
        engine.layer.attend(q[:, :3], batch)
    with pytest.raises(ValueError, match="2 query heads, but the layer has 4 sink_logits"):
        engine.layer.attend(q[:, :2], batch)
    with pytest.raises(TypeError, match="batch must be a PagedBatch"):
        engine.layer.attend(q, tuple(batch))


def test_options_that_pools_cannot_serve(rng):
    profile = make_profile(rng)
    with pytest.raises(ValueError, match="hot_window must be a multiple of 128"):
        tq.PagedLayer(profile, hot_window=100)
    with pytest.raises(ValueError, match="sink_tokens"):
        tq.PagedLayer(profile, sink_tokens=PAGE + 1)
    with pytest.raises(TypeError, match="no option 'min_tokens'"):
        tq.PagedLayer(profile, min_tokens=2048)
    with pytest.raises(TypeError, match="profile must be one layer's"):
        tq.PagedLayer(None)
