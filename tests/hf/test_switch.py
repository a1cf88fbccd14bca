"""`hf.enable`."""

import copy
import pickle
from threading import Thread

import pytest
import torch
from tiny_models import (
    EARLY,
    KINDS,
    LOSSLESS,
    assert_same_generation,
    assert_same_logits,
    build,
    calls_of,
    generate,
    left_padded,
    skip_if_drafts_cannot_be_undone,
    tiny,
    tokens,
)
from transformers import DynamicCache, GenerationConfig, LlamaForCausalLM, StaticCache

from turboquant_c import hf


def cache_of(model, **options):
    options = {"max_new_tokens": 2, "return_dict_in_generate": True} | options
    return model.generate(tokens(20), **options).cache


def traces(model):
    """Every attribute and hook of every module, and both configs."""
    modules = [
        {
            name: list(value) if "hook" in name and value else id(value)
            for name, value in vars(x).items()
        }
        for x in model.modules()
    ]
    return modules, vars(model.config).copy(), model.generation_config.to_dict()


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}, {"guidance_scale": 2}],
    ids=str,
)
@pytest.mark.parametrize("name", KINDS)
def test_generate_gives_the_stock_result(name, options):
    model = build(name)
    inputs = tokens(160) if "guidance_scale" in options else left_padded([160, 70])
    expected = generate(model, inputs, **options)
    with hf.enable(model, prefill_chunk_size=50, **LOSSLESS):
        assert_same_generation(generate(model, inputs, **options), expected)


@pytest.mark.parametrize("name", KINDS)
def test_drafts_after_a_chunked_prompt(name):
    skip_if_drafts_cannot_be_undone(name)
    model, assistant, ids = build(name), build("llama", seed=1), tokens(50).repeat(1, 3)
    expected = generate(model, ids)
    with hf.enable(model, prefill_chunk_size=37, **LOSSLESS), hf.enable(assistant):
        assert_same_generation(generate(model, ids, prompt_lookup_num_tokens=4), expected)
        assert_same_generation(generate(model, ids, assistant_model=assistant), expected)


def test_each_generate_gets_a_fresh_cache_with_the_options():
    model = build("llama")
    hf.enable(model, keys="tq4", layer_options={1: {"keys": "tq8"}})
    first, second = cache_of(model), cache_of(model)
    assert first is not second
    assert first.get_seq_length() == second.get_seq_length() == 21
    assert [rows[0].options["keys"] for rows in second.kv_caches.values()] == ["tq4", "tq8"]


def test_it_covers_other_threads_and_a_method_found_earlier():
    model, results = build("llama"), []
    earlier = model.generate
    hf.enable(model)
    options = {"max_new_tokens": 1, "return_dict_in_generate": True}
    thread = Thread(target=lambda: results.append(earlier(tokens(5), **options)))
    thread.start()
    thread.join()
    assert isinstance(results[0].cache, hf.TurboQuantCache)


@pytest.mark.parametrize(
    ("switch", "call", "passes"),
    [
        ({}, {}, [512, 512, 76]),
        ({"prefill_chunk_size": 1000}, {}, [1000, 100]),
        ({"prefill_chunk_size": None}, {}, [1100]),
        ({}, {"prefill_chunk_size": 600}, [600, 500]),
        ({}, {"output_hidden_states": True}, [1100]),
    ],
    ids=str,
)
def test_long_prompts_are_read_in_chunks(switch, call, passes):
    model = build("llama")
    with hf.enable(model, **switch), calls_of(model) as calls:
        generate(model, tokens(1100), max_new_tokens=1, **call)
    assert calls == [(1, count) for count in passes]


def test_embeddings_are_read_in_chunks():
    model = build("llama")
    inputs = {"inputs_embeds": model.get_input_embeddings()(tokens(100))}
    expected = generate(model, inputs)
    with hf.enable(model, prefill_chunk_size=30), calls_of(model) as calls:
        assert_same_generation(generate(model, inputs), expected)
    assert calls[:4] == [(1, 30)] * 3 + [(1, 10)]


def test_a_call_may_choose_another_cache_or_none():
    model = build("llama")
    hf.enable(model)
    assert type(cache_of(model, cache=DynamicCache(config=model.config))) is DynamicCache
    assert type(cache_of(model, cache_implementation="static")) is StaticCache
    assert cache_of(model, use_cache=False) is None
    own = hf.TurboQuantCache(model)
    assert cache_of(model, cache=own) is own


@pytest.mark.parametrize(
    "default", [{"use_cache": False}, {"cache_implementation": "static"}], ids=str
)
@pytest.mark.parametrize("as_pipelines_do", [False, True])
def test_a_checkpoints_defaults_do_not_turn_it_off(default, as_pipelines_do):
    model, ids = build("llama", use_cache=False), tokens(20)
    model.generation_config = GenerationConfig(
        max_new_tokens=4, return_dict_in_generate=True, **default
    )
    given = copy.deepcopy(model.generation_config) if as_pipelines_do else None
    expected = model.generate(ids, given).sequences
    with hf.enable(model):
        output = model.generate(ids, given)
    assert torch.equal(output.sequences, expected)
    assert output.cache.token_ids.tolist() == expected[:, :-1].tolist()
    assert given in (None, model.generation_config)


def test_scoring_covers_plain_calls():
    model, ids = build("llama"), tokens(300)
    stock = model(ids, labels=ids)
    compressed = copy.deepcopy(model)
    expected = compressed(ids, labels=ids, cache=hf.TurboQuantCache(compressed, **EARLY))
    assert expected.loss != stock.loss
    with hf.enable(model, **EARLY):
        assert torch.equal(model(ids).logits, stock.logits)
    with hf.enable(model, scoring=True, profile=None, **EARLY):
        assert model(ids, labels=ids).loss == expected.loss
        assert torch.equal(model(ids, use_cache=False).logits, expected.logits)
        assert torch.equal(model(ids, cache=DynamicCache(config=model.config)).logits, stock.logits)
        assert cache_of(model, use_cache=False) is None


def test_scoring_says_once_that_it_has_compressed_nothing(recwarn):
    model = build("llama")
    with hf.enable(model, scoring=True, profile=None, min_tokens=400):
        generate(model, tokens(10))
        model(tokens(401))
        assert not recwarn
        model(**left_padded([400, 20]))
        model(tokens(30))
    assert ["nothing is compressed in 400" in str(x.message) for x in recwarn] == [True]


@pytest.mark.filterwarnings("ignore:scoring")
def test_scoring_a_batch_padded_on_the_right():
    model, inputs = build("gpt2"), left_padded([30, 12])
    inputs = {name: part.flip(1) for name, part in inputs.items()}
    real, expected = inputs["attention_mask"].bool(), model(**inputs).logits
    with hf.enable(model, scoring=True):
        assert_same_logits(model(**inputs).logits[real], expected[real])


@pytest.mark.parametrize("name", KINDS)
def test_disable_leaves_no_trace(name):
    model = build(name)
    cache_of(model)  # transformers leaves some of its own
    before = traces(model)
    switch = hf.enable(model, scoring=True)
    kept = cache_of(model)
    for _ in range(2):
        switch.disable()
        assert traces(model) == before
    assert type(cache_of(model)) is DynamicCache
    with pytest.raises(ValueError, match="disabled"):
        model(tokens(1), cache=kept)


def test_a_generate_under_way_outlives_the_switch():
    model, ids = build("llama"), tokens(10)
    expected, switch = generate(model, ids), hf.enable(model)

    def disable(ids, scores):
        switch.disable()
        return scores

    assert_same_generation(generate(model, ids, logits_processor=[disable]), expected)
    assert type(cache_of(model)) is DynamicCache


def test_subclass_that_passes_its_arguments_on():
    class Logged(LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    model, ids = Logged(tiny("llama").config).eval(), tokens(10)
    expected = model(ids).logits
    with hf.enable(model, scoring=True):
        assert cache_of(model, use_cache=True).token_ids.shape == (1, 21)
        assert_same_logits(model(ids).logits, expected)


def test_an_exception_disables_it():
    model = build("llama")
    with pytest.raises(KeyboardInterrupt), hf.enable(model):
        raise KeyboardInterrupt
    assert "forward" not in vars(model)


def test_a_cache_of_ones_own_outlives_the_switch():
    model, ids = build("llama"), tokens(10)
    with hf.enable(model):
        cache = hf.TurboQuantCache(model)
    assert_same_logits(model(ids, cache=cache).logits, model(ids).logits)
    assert type(cache_of(model)) is DynamicCache


def test_the_latest_switch_rules():
    def keys():
        return cache_of(model).kv_caches[0][0].options["keys"]

    model = build("llama")
    first = hf.enable(model, keys="tq4")
    with hf.enable(model, keys="tq8"):
        assert keys() == "tq8"
    assert keys() == "tq4"
    second = hf.enable(model, keys="tq2")
    first.disable()
    assert keys() == "tq2"
    second.disable()
    assert "forward" not in vars(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_model_is_switched_on_by_itself(duplicate):
    model, ids = build("llama"), tokens(10)
    expected = generate(model, ids)
    with hf.enable(model):
        twin = duplicate(model)
    model.model.norm.weight.zero_()
    assert isinstance(cache_of(twin), hf.TurboQuantCache)
    assert_same_generation(generate(twin, ids), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"keys": "int3"}, ValueError, "int3"),
        ({"hot_windw": 3}, TypeError, "hot_windw"),
        ({"prefill_chunk_size": 0}, ValueError, "prefill_chunk_size"),
        ({"scoring": "yes"}, TypeError, "scoring"),
    ],
)
def test_a_mistake_is_refused_at_once_and_changes_nothing(options, error, message):
    model = build("llama")
    with pytest.raises(error, match=message):
        hf.enable(model, **options)
    assert "forward" not in vars(model)


def test_what_cannot_be_served_is_refused_at_once():
    with pytest.raises(hf.UnsupportedError, match="AttentionInterface"):
        hf.enable(build("bloom"))
    with pytest.raises(TypeError, match="LlamaConfig"):
        hf.enable(tiny("llama").config)
