"""Frequencies that depend on the length. The right logits are those of one pass with no cache."""

import pytest
from tiny_models import (
    LOSSLESS,
    assert_same_logits,
    build,
    calls_of,
    filled,
    generate,
    left_padded,
    logits_in_chunks,
    tokens,
)

from turboquant_c import hf
from turboquant_c.measure.quality import evaluate
from turboquant_c.measure.samples import cut_samples
from turboquant_c.measure.settings import Setting
from turboquant_c.measure.torch_runner import TorchRunner

LIMIT = 64
SHAPES = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": LIMIT}
LONG |= {"short_factor": [1.0] * 8, "long_factor": [1.0 + 4 * i for i in range(8)], "factor": 32}
MODELS = {
    "phi3": {"rope_parameters": LONG, "original_max_position_embeddings": LIMIT},
    "llama": {"rope_parameters": LONG},  # whose stock generate mixes the two
    "phimoe": {
        "rope_parameters": LONG | {"short_mscale": 1.0, "long_mscale": 1.5},
        "num_local_experts": 2,
    },
}


@pytest.fixture(params=MODELS)
def model(request):
    return build(request.param, **SHAPES | MODELS[request.param])


def assert_each_step_is_one_pass(model, result):
    sequences, logits = result
    for step, own in enumerate(logits.unbind(1), start=sequences.shape[1] - logits.shape[1]):
        assert_same_logits(own, model(sequences[:, :step], use_cache=False).logits[:, -1])


@pytest.mark.parametrize("chunk", [None, 20])
@pytest.mark.parametrize("length", [LIMIT - 3, LIMIT, LIMIT + 1, 150])
def test_generate_across_and_beyond_the_limit(model, length, chunk):
    cache = hf.TurboQuantCache(model, **LOSSLESS)
    with calls_of(model) as calls:
        result = generate(model, tokens(length), cache, prefill_chunk_size=chunk)
    assert_each_step_is_one_pass(model, result)
    assert cache.token_ids.tolist() == result[0][:, :-1].tolist()
    assert calls[0] == (1, chunk or length)


def test_padded_beams_across_the_limit():
    model, inputs = build("phi3", **SHAPES | MODELS["phi3"]), left_padded([LIMIT - 2, 30])
    expected = generate(model, inputs, num_beams=2)
    with hf.enable(model, prefill_chunk_size=20):
        ours = generate(model, inputs, num_beams=2)
    assert_same_logits(ours[1], expected[1])


@pytest.mark.parametrize(("held", "asked", "read"), [(100, 40, 40), (40, 100, 100), (80, 100, 20)])
def test_saved_prefix_is_used_only_on_its_own_side(model, held, asked, read, tmp_path):
    ids = tokens(100)
    filled(model, ids[:, :held]).save(tmp_path / "prompt.tqc")
    cache = hf.TurboQuantCache.load(tmp_path / "prompt.tqc", model)
    with calls_of(model) as calls:
        result = generate(model, ids[:, :asked], cache)
    assert_each_step_is_one_pass(model, result)
    assert calls[0] == (1, read)


def test_plain_calls_cross_the_limit_both_ways(model):
    ids, cache = tokens(100), hf.TurboQuantCache(model)
    logits = logits_in_chunks(model, ids, cache, [50, 50])
    assert_same_logits(logits[:, 50:], model(ids).logits[:, 50:])
    cache.crop(-70)
    assert_same_logits(model(ids[:, 30:40], cache=cache).logits, model(ids[:, :40]).logits[:, 30:])


def test_embeddings_cannot_be_read_again(model):
    cache = hf.TurboQuantCache(model)
    model(inputs_embeds=model.get_input_embeddings()(tokens(LIMIT)), cache=cache)
    with pytest.raises(hf.UnsupportedError, match="LongRoPE"):
        model(tokens(1), cache=cache)
    assert cache.get_seq_length() == LIMIT


def test_dynamic_scaling_in_chunks_and_after_a_prefix():
    def fresh():  # its rotary module remembers the longest call
        rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
        return build("llama", rope_parameters=rope, max_position_embeddings=LIMIT)

    model, ids = fresh(), tokens(150)
    _, logits = generate(model, ids, filled(model, ids[:, :100]), prefill_chunk_size=40)
    assert_same_logits(logits, generate(fresh(), ids)[1])


def test_eval_compares_like_with_like():
    model = build("phi3", **SHAPES | MODELS["phi3"])
    samples = cut_samples(tokens(LIMIT + 8)[0].tolist(), [], LIMIT + 8, ["text"], encode=None)
    assert len(samples[0].prompt) < LIMIT
    (exact,) = evaluate(
        TorchRunner(model), samples, [Setting.parse("tq3")]
    )  # too short to seal a page
    assert exact.text.kl.mean < 1e-6  # float32's rounding
