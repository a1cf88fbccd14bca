"""After a cut, the next tokens see as many exact ones as in a cache that was never cut.

With one layer, keys depend on no attention. So such a cache must give the same logits, and not
just similar ones.
"""

import copy

import pytest
import torch
from tiny_models import (
    assert_same_generation,
    assert_same_logits,
    build,
    calls_of,
    filled,
    generate,
    padded_left,
    tiny,
    tokenizer,
    tokens,
)

from turboquant_c import hf

OTHER = torch.ones(1, 1).long()  # a token that `tokens` never gives
SIZES = {"min_tokens": 300, "hot_window": 100}  # pages start at 4, 132, 260, 388 and 516


def joined(*parts):
    return torch.cat(parts, dim=1)


@pytest.fixture(scope="module")
def model():
    return build("llama", num_hidden_layers=1, max_position_embeddings=256)


@pytest.fixture(scope="module")
def options(model):
    return SIZES | {"profile": hf.measure_profile(model, tokenizer)}


@pytest.fixture
def old():
    return tokens(700)


@pytest.mark.parametrize(
    ("common", "kept", "how"),
    [
        (60, 4, {}),
        (299, 4, {}),
        (615, 388, {}),
        (616, 616, {}),
        (450, 260, {"num_beams": 2}),
        (450, 260, {"prompt_lookup_num_tokens": 3}),
    ],
    ids=str,
)
def test_a_second_question(model, options, old, common, kept, how):
    cache, new = filled(model, old, **options), joined(old[:, :common], OTHER, tokens(9))
    assert copy.copy(cache).crop_to_prefix(new) == kept
    fresh = hf.TurboQuantCache(model, **options)
    expected = generate(model, new, fresh, num_beams=how.get("num_beams", 1))
    assert_same_generation(generate(model, new, cache, **how), expected)


def test_regenerating_again_and_again(model, options):
    cache, prompt = hf.TurboQuantCache(model, **options), tokens(480)
    first = generate(model, prompt, cache, max_new_tokens=12)  # which seals a page at 488
    for _ in range(2):
        with calls_of(model) as calls:
            assert_same_generation(generate(model, prompt, cache, max_new_tokens=12), first)
        assert calls[0] == (1, 480 - 260)


def test_cropping_to_a_prefix_goes_back_only_once(model, options, old):
    cache, new = filled(model, old, **options), joined(old[:, :450], OTHER)
    assert [cache.crop_to_prefix(new) for _ in range(2)] == [260, 260]
    with calls_of(model) as calls:
        logits = model(new[:, 260:], cache=copy.copy(cache)).logits[:, -1]
    assert calls == [(1, 191)]
    assert_same_logits(logits, generate(model, new, hf.TurboQuantCache(model, **options))[1][:, 0])
    short = joined(old[:, :260], OTHER)  # which continues all that the cache holds
    assert_same_generation(generate(model, short, cache), generate(model, short))


@pytest.mark.parametrize("batch", [1, 2], ids=["one document", "one for each"])
def test_padded_questions(model, options, batch):
    old = tokens(700, batch)
    new = padded_left([joined(old[:1, :600], OTHER), joined(old[-1:, :450], OTHER, tokens(30))])
    fresh = hf.TurboQuantCache(model, **options)
    assert_same_generation(
        generate(model, new, filled(model, old, **options)), generate(model, new, fresh)
    )


def crop(model, old, length, options, folder):
    cache = filled(model, old, **options)
    cache.crop(length - old.shape[1])
    return cache


def crop_and_save(model, old, length, options, folder):
    crop(model, old, length, options, folder).save(folder / "prompt.tqc")
    return hf.TurboQuantCache.load(folder / "prompt.tqc", model)


def interrupt(module, args, output):
    raise KeyboardInterrupt


def fail_twice(model, old, length, options, folder):
    """The second call fails as it reads again what the first has sealed."""
    cache = filled(model, old[:, :length], **options)
    for _ in range(2):
        with model.lm_head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model(old[:, length:], cache=cache)
        assert cache.token_ids.tolist() == old[:, :length].tolist()
    return cache


@pytest.mark.parametrize("length", [60, 450])
@pytest.mark.parametrize("cut", [crop, crop_and_save, fail_twice])
def test_any_call_after_any_cut(model, options, old, cut, length, tmp_path):
    cache, more = cut(model, old, length, options, tmp_path), tokens(5)
    never_cut = filled(model, old[:, :length], **options)
    for call in (
        lambda cache: model(more, cache=cache).logits,
        lambda cache: generate(model, joined(old[:, :length], more), cache)[1],
    ):
        assert_same_logits(call(copy.copy(cache)), call(copy.copy(never_cut)))


@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma4_text", "qwen3_5_text"])
def test_a_short_prompt_is_not_coloured_by_a_long_one(name):
    model, old = tiny(name), tokens(302)
    new = joined(old[:, :298], OTHER)  # a sliding window can go back that far, but no further
    assert_same_generation(
        generate(model, new, filled(model, old, **SIZES), max_new_tokens=1),
        generate(model, new, max_new_tokens=1),
    )
    if name != "qwen3_5_text":  # whose recurrent state refuses a crop
        cache = crop(model, old, 298, SIZES, None)
        assert_same_logits(model(OTHER, cache=cache).logits, model(new).logits[:, -1:])
