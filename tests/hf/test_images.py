"""Images: input that token ids do not show, and position ids that depend on it."""

import copy

import pytest
import torch
from tiny_models import (
    COMMON,
    GROUPED,
    assert_same_generation,
    assert_same_logits,
    calls_of,
    generate,
    padded_left,
    tokens,
)
from transformers import AutoConfig, AutoModelForImageTextToText

from turboquant_c import hf

IMAGE, START, END, VIDEO = range(97, 101)
TEXT = COMMON | GROUPED | {"vocab_size": 104}
SPATIAL = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
VISION = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4, "initializer_range": 0.15}
PLAIN_VISION = VISION | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
CONFIGS = {
    "qwen3_vl": {
        "text_config": TEXT | {"rope_parameters": SPATIAL},
        "vision_config": VISION
        | {"depth": 2, "num_heads": 2, "out_hidden_size": 64}
        | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        "video_token_id": VIDEO,
        "vision_start_token_id": START,
        "vision_end_token_id": END,
    },
    "llava": {"text_config": TEXT, "vision_config": PLAIN_VISION},
}
ONLY_IMAGES = {"suppress_tokens": list(range(97, 104))}  # the answer has no placeholders


def build(name, **config):
    config = AutoConfig.for_model(name, **config or CONFIGS[name], image_token_id=IMAGE)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config).eval()
    model.generation_config.update(**ONLY_IMAGES)
    return model


@pytest.fixture(params=CONFIGS)
def model(request):
    return build(request.param)


def prompt(*parts):
    """Text of these lengths, with an image of 18 tokens between each two."""
    image = torch.tensor([[START, *[IMAGE] * 16, END]])
    return torch.cat([piece for count in parts for piece in (image, tokens(count))][1:], dim=1)


def shown(model, ids, *seeds):
    """What a processor gives, with an image for each seed."""
    pixels = [torch.randn(64 * 96, generator=torch.Generator().manual_seed(x)) for x in seeds]
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    if model.config.model_type == "llava":
        return inputs | {"pixel_values": torch.stack(pixels)[:, :768].reshape(-1, 3, 16, 16)}
    return inputs | {
        "pixel_values": torch.cat(pixels).view(-1, 96),
        "image_grid_thw": torch.tensor([[1, 8, 8]] * len(seeds)),
        "mm_token_type_ids": (ids == IMAGE).int(),
    }


def holding(model, inputs):
    cache = hf.TurboQuantCache(model)
    model(**inputs, cache=cache)
    return cache


def assert_served(model, inputs, cache, read=None, **options):
    expected = generate(model, inputs, **options)
    with calls_of(model) as calls:
        assert_same_generation(generate(model, inputs, cache, **options), expected)
    assert read is None or calls[0][1] <= read


def test_same_image_is_kept_and_another_is_read(model):
    ids = prompt(10, 30)
    cache = holding(model, shown(model, ids[:, :50], 1))
    assert_served(model, shown(model, ids, 1), copy.copy(cache), read=8)
    assert_served(model, shown(model, ids, 2), copy.copy(cache), read=48)
    assert copy.copy(cache).crop_to_prefix(**shown(model, ids, 1)) == 50
    assert copy.copy(cache).crop_to_prefix(**shown(model, ids, 2)) in (10, 11)
    assert cache.crop_to_prefix(ids) in (10, 11)


def test_chat_that_adds_an_image(model):
    first, cache = prompt(10, 10), hf.TurboQuantCache(model)
    answer, _ = generate(model, shown(model, first, 1), cache)
    assert_served(model, shown(model, torch.cat([answer, prompt(3, 5)], dim=1), 1, 2), cache)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_padded_batch_of_images_in_chunks(model, options):
    ids = padded_left([prompt(20, 30), prompt(3, 35)])["input_ids"]
    expected = generate(model, shown(model, ids, 1, 2), **options)
    with hf.enable(model, prefill_chunk_size=8):
        assert_same_generation(generate(model, shown(model, ids, 1, 2), **options), expected)


def test_same_tokens_with_two_images_do_not_share_pages(model):
    inputs = shown(model, prompt(5, 5).repeat(2, 1), 1, 2)
    assert_served(model, inputs, hf.TurboQuantCache(model), do_sample=True, num_return_sequences=2)


def test_positions_after_an_image_outlive_a_restart_and_other_callers(model, tmp_path):
    ids = prompt(10, 30)
    expected = generate(model, shown(model, ids, 1))
    holding(model, shown(model, ids[:, :50], 1)).save(tmp_path / "prompt.tqc")
    restarted = build(model.config.model_type)
    generate(restarted, shown(model, prompt(2, 2, 2), 3, 4))
    cache = hf.TurboQuantCache.load(tmp_path / "prompt.tqc", restarted)
    assert_same_logits(
        restarted(ids[:, 50:], cache=copy.copy(cache)).logits[:, -1], expected[1][:, 0]
    )
    assert_same_generation(generate(restarted, ids, cache), expected)


def test_positions_go_back_with_a_crop(model):
    ids, text = prompt(10, 30), tokens(5)
    cache = holding(model, shown(model, ids, 1))
    cache.crop(-50)
    expected = model(torch.cat([ids[:, :8], text], dim=1)).logits[:, 8:]
    assert_same_logits(model(text, cache=cache).logits, expected)


def test_image_that_is_neither_held_whole_nor_given_is_refused(model):
    ids = prompt(10, 30)
    cache = holding(model, shown(model, ids, 1))
    cache.crop(-40)
    with pytest.raises(ValueError, match="images or other media again"):
        generate(model, ids, cache)
    assert_served(model, shown(model, ids, 1), cache)


def test_plain_call_cannot_number_an_image_after_a_prefix():
    model, ids = build("qwen3_vl"), prompt(10, 5)
    cache = holding(model, {"input_ids": ids[:, :5]})
    with pytest.raises(hf.UnsupportedError, match="give position_ids"):
        model(**shown(model, ids[:, 5:], 1) | {"attention_mask": None}, cache=cache)


def test_bidirectional_image_is_refused_in_any_chunk():
    text = TEXT | {"layer_types": ["full_attention"] * 2}
    model = build("gemma3", text_config=text, vision_config=PLAIN_VISION, mm_tokens_per_image=16)
    ids = prompt(40, 5)
    inputs = {"input_ids": ids, "pixel_values": torch.randn(1, 3, 16, 16)}
    with hf.enable(model, prefill_chunk_size=20), pytest.raises(ValueError, match="not causal"):
        generate(model, inputs | {"token_type_ids": (ids == IMAGE).int()})


def test_cross_attention_model_is_served_for_text_and_refused_for_images():
    text = TEXT | {"num_hidden_layers": 3, "cross_attention_layers": [1], "head_dim": 16}
    vision = VISION | {"num_hidden_layers": 2, "num_global_layers": 1, "attention_heads": 2}
    vision |= {"image_size": 8, "vision_output_dim": 64, "intermediate_layers_indices": [0]}
    model, ids = build("mllama", text_config=text, vision_config=vision), tokens(20)
    cache = hf.TurboQuantCache(model)
    assert_served(model, ids, cache)
    assert list(cache.kv_caches) == [0, 2]
    with pytest.raises(hf.UnsupportedError, match="text alone"):
        model(ids, cross_attention_states=torch.randn(1, 5, 64), cache=hf.TurboQuantCache(model))


def test_a_cut_goes_back_past_an_image_only_if_that_is_given(model):
    ids = prompt(10, 200)
    cache = hf.TurboQuantCache(model, min_tokens=200, hot_window=16)
    model(**shown(model, ids, 1), cache=cache)
    assert_served(model, shown(model, ids[:, :100], 1), copy.copy(cache), read=96)
    with calls_of(model) as calls:
        generate(model, ids[:, :100], copy.copy(cache))
        cache.crop(-129)
        model(ids[:, 99:100], cache=cache)
    after_the_image = 100 - 28 + (model.config.model_type == "llava")  # whose END is text
    assert [calls[0], *calls[-2:]] == [(1, after_the_image), (1, after_the_image - 1), (1, 1)]
