"""On device arrays a step only enqueues its work, and reports through a fault word."""

import sys

import numpy as np
import pytest

import turboquant_c as tq
from mock_device_arrays import DEVICE_TYPES, CuPyArray, DeviceArray, mock_cupy
from oracle import assert_same_bits
from paged_engine import UNWRITTEN, Engine
from turboquant_c._native.device import DeviceBuffer


@pytest.fixture
def put(backend, monkeypatch):
    if backend.partition("-")[0] not in DEVICE_TYPES:
        pytest.skip(f"{backend} has no device arrays")
    monkeypatch.setitem(sys.modules, "cupy", mock_cupy(backend))
    return lambda x: CuPyArray(backend, x)


@pytest.fixture
def engine(rng, backend, put):
    return Engine(rng, backend, blocks=4)


def on_device(put, step):
    *rows, batch = step
    return *map(put, rows), tq.PagedBatch(*map(put, batch[:6]))


def test_a_step_on_device_arrays_allocates_and_copies_nothing(engine, put, monkeypatch):
    request = engine.request()
    engine.append({request: 250})
    *rows, batch = on_device(put, engine.plan({request: 16}, padding=1))
    scratch = np.empty(engine.layer.scratch_bytes(1, 17, 4, batch.page_table.shape[1]), np.uint8)
    batch, out = batch._replace(scratch=put(scratch)), put(np.full((17, 4, 64), 7, np.float32))
    with monkeypatch.context() as patch:
        for method in "__init__", "_copy":
            patch.delattr(DeviceBuffer, method)
        engine.layer.step(*rows, batch, out=out)
    engine.layer.synchronize()
    engine.collect({request: 16}, out.get())
    engine.pages = batch.pages.get()
    engine.assert_outputs([request], gpu=True)
    engine.assert_pages(request, 1)
    assert not out.get()[-1].any()


def test_any_dlpack_arrays_serve(engine, backend):
    step = engine.plan({engine.request(): 6})
    placed = on_device(lambda x: DeviceArray(backend, x), step)
    assert_same_bits(engine.layer.step(*placed), engine.layer.step(*step))


@pytest.mark.parametrize("own_word", [False, True])
def test_a_bad_block_sets_the_fault_word_and_is_not_followed(engine, put, own_word):
    """The pools are the middle of their buffers, so the bad entries point at memory that exists."""
    step = engine.plan({engine.request(): 6})
    step[3].page_table[0, 0], step[3].window_table[0, 0] = -1, 2
    *rows, batch = on_device(put, step)
    word = put(np.zeros(1, np.int64))
    inner = batch._replace(
        pages=batch.pages[1:3], window=batch.window[1:3], fault=word if own_word else None
    )
    engine.layer.step(*rows, inner)
    if own_word:
        engine.layer.synchronize()
    with pytest.raises(ValueError, match="table entry 0 of request 0 is not a block of its pool"):
        engine.layer.raise_fault(word.get()[0]) if own_word else engine.layer.synchronize()
    engine.layer.synchronize()
    assert (batch.pages.get() == UNWRITTEN).all()
    assert (batch.window.get() == UNWRITTEN).all()
