"""Logits with our cache against transformers' own eager attention, with no cache at all."""

import pytest
import torch
from noisy_pages import error_of
from tiny_models import (
    ARCHITECTURES,
    EARLY,
    LOSSLESS,
    VOCABULARY,
    assert_same_logits,
    build,
    logits_in_chunks,
    relative_error,
    tiny,
    tokens,
)
from transformers import AutoConfig, AutoModelForImageTextToText, DynamicCache

from turboquant_c.hf import TurboQuantCache, UnsupportedError

CHUNKS = [200, 1, 2, 3, 69, 1, 1, 23]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_lossless_pages_give_the_stock_logits(name):
    model, ids = tiny(name), tokens(300)
    cache = TurboQuantCache(model, **LOSSLESS)
    assert_same_logits(logits_in_chunks(model, ids, cache, CHUNKS), model(ids).logits)
    assert cache.get_seq_length() == 300


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_error_falls_as_the_format_widens(name):
    model, ids = tiny(name), tokens(300)
    expected = model(ids).logits
    errors = {}
    for format in ("tq3", "tq4", "tq8"):
        cache = TurboQuantCache(model, keys=format, values=format, **EARLY)
        errors[format] = relative_error(logits_in_chunks(model, ids, cache, [150] * 2), expected)
        assert errors[format] < error_of(model, format, ids)
    assert 0 < errors["tq8"] < errors["tq4"] < errors["tq3"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_window_takes_the_models_dtype(dtype):
    model, ids = build("llama").to(dtype), tokens(100)
    narrow, wide = TurboQuantCache(model), TurboQuantCache(model, window_dtype="float32")
    logits = model(ids, cache=narrow).logits
    model(ids, cache=wide)
    assert logits.dtype == dtype
    # The two passes round some 64 times between them, independently and by at most eps.
    assert relative_error(logits, model(ids).logits) < 64**0.5 * torch.finfo(dtype).eps
    (narrow_row,), (wide_row,) = narrow.kv_caches[0], wide.kv_caches[0]
    assert (narrow_row.decode()[0] == wide_row.decode()[0]).all()
    assert narrow.nbytes < wide.nbytes


def test_layers_that_share_keys_may_read_only_the_last_positions():
    model, ids = tiny("gemma4_text"), tokens(200)
    logits = model(ids, cache=TurboQuantCache(model, **LOSSLESS), logits_to_keep=3).logits
    assert_same_logits(logits, model(ids).logits[:, -3:])


def test_sliding_layers_free_what_is_out_of_reach():
    model = tiny("mistral")
    cache = TurboQuantCache(model)
    model(tokens(300), cache=cache)
    before = cache.nbytes
    model(tokens(512), cache=cache)
    assert cache.nbytes <= before


def test_options_can_differ_by_layer():
    model = tiny("llama")
    cache = TurboQuantCache(
        model, layer_options={-1: {"keys": "tq8"}}, max_logit_error=None, **EARLY
    )
    model(tokens(150), cache=cache)
    formats = [set(rows[0].report()[0].key_pages) for rows in cache.kv_caches.values()]
    assert formats == [{"tq3"}, {"tq8"}]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_other_caches_work_before_and_after(attention):
    model, ids = build("mistral", attention=attention), tokens(80)

    def stock():
        return logits_in_chunks(model, ids, DynamicCache(config=model.config), [70, 1, 9])

    before = stock()
    model(ids, cache=TurboQuantCache(model))
    assert torch.equal(stock(), before)
    assert model.config._attn_implementation == attention


def test_multimodal_model_is_served_for_text_and_refused_for_images():
    text = tiny("gemma3_text").config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=text,
        vision_config=vision,
        mm_tokens_per_image=4,
        image_token_index=VOCABULARY,
    )
    model, ids = AutoModelForImageTextToText.from_config(config).eval(), tokens(100)
    types = torch.zeros_like(ids)
    logits = model(ids, token_type_ids=types, cache=TurboQuantCache(model)).logits
    assert_same_logits(logits, model(ids, token_type_ids=types).logits)

    types[0, 70:74] = 1
    with pytest.raises(UnsupportedError, match=r"gemma3.*not causal"):
        model(ids, token_type_ids=types, cache=TurboQuantCache(model))
