"""The simulated caches, against their formats' definitions."""

import math

import numpy as np
import pytest
import torch
from tiny_models import GROUPED, build, tiny
from transformers import AutoConfig

from oracle.accuracy import SIGMAS
from turboquant_c.measure import rounding
from turboquant_c.measure.rivals import RIVALS
from turboquant_c.measure.settings import Setting
from turboquant_c.measure.simulated import SimulatedCache


def test_q4_0_rounds_as_ggml_defines_it():
    blocks = np.float32([[4.0, -4.0, 1.1, -0.3, 0.0], [0.0] * 5])
    assert rounding.round_q4_0(blocks).tolist() == [[4.0, -3.5, 1.0, -0.5, 0.0], [0.0] * 5]


def test_fp8_rounds_as_torch_does_and_saturates():
    rows = 30 * torch.randn(1000)
    assert np.array_equal(rounding.in_fp8(rows.numpy()), rows.to(torch.float8_e4m3fn).float())
    assert rounding.in_fp8(np.float32([1e4, -500])).tolist() == [448, -448]


def test_even_steps_span_each_row():
    rows = np.float32([[-1, 6, 0.4, 0.5, 5.7], [2] * 5])
    assert rounding.in_even_steps(rows, 3).tolist() == [[-1, 6, 0, 1, 6], [2] * 5]


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(("name", "expected"), [("q4_0", 0.0074), ("q8_0", 0.000029)])
def test_error_of_blocks_on_gaussian_rows(name, expected, dim):
    rows = torch.randn(500, dim).numpy()
    error = np.square(RIVALS[name].keys.round(rows) - rows).mean()
    # Each of 1,000 or more blocks has its own step, whose square deviates by 0.38 of its mean.
    assert float(error) == pytest.approx(expected, rel=SIGMAS * 0.38 / math.sqrt(1000))


@pytest.mark.parametrize(("bits", "distortion"), [(3, 0.03454), (4, 0.009497)])  # Max, 1960
def test_centroids_keep_a_rows_length_and_err_as_lloyd_max_codes_do(bits, distortion):
    rows = torch.randn(200, 1024).numpy()
    rows[:, 0] = 3  # which the rotation spreads
    rounded = rounding.in_centroids(rows, bits)
    np.testing.assert_allclose(*(np.linalg.norm(x, axis=1) for x in (rounded, rows)), rtol=2**-11)
    expected = 2 * (1 - math.sqrt(1 - distortion))  # between rows of one length
    # The tails make most of the spread: a value's squared error deviates by 4 times its mean.
    limit = SIGMAS * 4 / math.sqrt(rows.size)
    assert np.square(rounded - rows).mean() / rows.var() == pytest.approx(expected, rel=limit)


@pytest.mark.parametrize("dim", [16, 80, 96, 192])
def test_any_head_size_is_served(dim):
    rows = torch.randn(2, 3, dim).numpy()
    deviation = 3 / 127 / math.sqrt(12)  # of rounding, in a block whose largest value is 3
    np.testing.assert_allclose(RIVALS["q8_0"].keys.round(rows), rows, atol=SIGMAS * deviation)
    assert np.square(rounding.in_centroids(rows, 4) - rows).mean() < 0.03454  # as 3 bits would


def exact_rows(name, steps, config=None, layer=2):
    """Which of the rows that the last step reads are exact, by position; and the bytes held."""
    config = config or AutoConfig.for_model("llama", num_hidden_layers=6)
    cache, rows = (
        SimulatedCache(config, Setting.parse(name).rival),
        torch.randn(1, 2, sum(steps), 128),
    )
    for part in rows.split(steps, dim=2):
        keys, values = cache.update(part, -part, layer)
    first = sum(steps) - keys.shape[2]
    same = (keys == rows[:, :, first:]).all(3).all(1)[0]
    assert torch.equal(same, (values == -rows[:, :, first:]).all(3).all(1)[0])
    return (first + same.nonzero()[:, 0]).tolist(), cache.nbytes // 2


@pytest.mark.parametrize(
    ("name", "row_bytes"),
    [
        ("q4_0", 144),
        ("q8_0", 272),
        ("fp8", 256),
        ("turboquant_4bit_nc", 134),
        ("turboquant_3bit_nc", 102),
    ],
)
def test_a_decode_step_reads_every_row_rounded(name, row_bytes):
    assert exact_rows(name, [300, 128]) == ([], 428 * row_bytes)


def test_a_chunk_of_a_prompt_reads_itself_exact_only_in_vllms_turboquant():
    assert exact_rows("turboquant_3bit_nc", [300, 129])[0] == list(range(300, 429))
    assert exact_rows("q4_0", [300, 129])[0] == exact_rows("fp8", [300, 129])[0] == []


def test_vllm_leaves_two_layers_at_each_end_exact_but_not_in_a_hybrid():
    name = "turboquant_4bit_nc"
    found = [exact_rows(name, [10], layer=layer) for layer in range(6)]
    assert [len(rows) for rows, _ in found] == [10, 10, 0, 0, 10, 10]
    assert [size for _, size in found[:3]] == [10 * 1024, 10 * 1024, 10 * 134]
    assert exact_rows(name, [10], tiny("qwen3_5_text").config, layer=1)[0] == []


def test_the_window_is_ours():
    rows, size = exact_rows("q4_0,window", [2, 598, 100, 100])
    assert rows == [*range(4), *range(700 - 256, 800)]
    assert size == 512 * 144 + (800 - 512) * 1024  # four pages are due


def test_a_sliding_layer_holds_only_its_window():
    config = build("mistral", **GROUPED, sliding_window=400).config
    rows, size = exact_rows("q4_0,window", [700, 100], config, layer=0)
    assert rows == list(range(700 - 256, 800))
    assert size == 112 * 144 + 288 * 1024
