"""What earlier releases stored still opens.

This file wrote the files in `released`: run with release 0.1.0, and `write_profiled` with the last
commit whose profiles named no tokenizer, 21a72d3. Never write them again.
"""

import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from tiny_models import (
    EARLY,
    assert_same_generation,
    assert_same_logits,
    build,
    generate,
    stored,
    tokenizer,
)

from turboquant_c import hf
from turboquant_c.hf import TurboQuantCache

FOLDER = Path(__file__).with_name("released")
IDS = (torch.arange(160)[None] ** 2) % 89 + 2
MASK = (torch.arange(12) >= torch.tensor([[0], [5]])).long()
SMALL = {"num_key_value_heads": 1, "head_dim": 16}


def model_of(name):
    """Its weights owe nothing to a generator or to rounding, which may differ between releases."""
    model = build(name, **SMALL)
    for index, (_, weight) in enumerate(sorted(model.named_parameters())):
        steps = (torch.arange(weight.numel()) + 31 * index) ** 2 % 251 - 125
        weight.data = (steps / 512).view_as(weight)
    return model


def test_compressed_prompt_continues():
    model, path = model_of("llama"), FOLDER / "sealed.tqc"
    cache = TurboQuantCache.load(path, model)
    assert cache.token_ids.tolist() == IDS[:, :150].tolist()
    assert cache.kv_caches[0][0].report()[0].key_pages
    decoded = safetensors.torch.load_file(FOLDER / "sealed-keys.safetensors")["keys"]
    moved = torch.from_numpy(cache.kv_caches[1][0].decode()[0]) - decoded
    # Its row pages have been migrated, which rounds their scales to bfloat16.
    assert moved.norm(dim=-1).max() <= 2**-8 * decoded.norm(dim=-1).max()
    before = stored(cache)
    assert cache.crop_to_prefix(IDS) == 150
    assert stored(cache) == before
    generate(model, IDS, cache)
    assert cache.get_seq_length() == 167
    with pytest.raises(ValueError, match="another model"):
        TurboQuantCache.load(path, build("llama", **SMALL))


def test_padded_batch_with_a_recurrent_state_continues():
    model = model_of("qwen3_5_text")
    inputs = {"input_ids": IDS[:, :12] * MASK, "attention_mask": MASK}
    cache = TurboQuantCache.load(FOLDER / "padded.tqc", model)
    logits = model(inputs["input_ids"][:, 9:], attention_mask=MASK, cache=cache).logits
    assert_same_logits(logits, model(**inputs).logits[:, 9:])
    cache = TurboQuantCache.load(FOLDER / "padded.tqc", model)
    assert_same_generation(generate(model, inputs, cache), generate(model, inputs))


@pytest.mark.filterwarnings("error::UserWarning")
def test_profile_and_a_prompt_that_was_cut_under_it():
    model, path = model_of("llama"), FOLDER / "profiled.tqp"
    profile = hf.find_profile(model, path, tokenizer)
    with pytest.raises(ValueError, match="weights differ"):
        hf.find_profile(build("llama", **SMALL), path)
    cache = TurboQuantCache.load(FOLDER / "profiled.tqc", model)
    assert (cache.profile, cache.token_ids.tolist()) == (profile, IDS[:, :140].tolist())
    never_cut = TurboQuantCache(model, profile=profile, window_dtype="float16", **EARLY)
    expected = model(IDS, cache=never_cut).logits[:, 140:]
    assert_same_logits(model(IDS[:, 140:], cache=cache).logits, expected)


def test_model_that_was_pickled_with_its_wrapper():
    """The pickle is of the wrapper alone, with `len` for the forward and no config."""
    wrapper = pickle.loads((FOLDER / "wrapper.pickle").read_bytes())
    assert wrapper([1, 2, 3]) == 3


def write_profiled():
    model = model_of("llama")
    options = {"profile": "auto", "tokenizer": tokenizer, "window_dtype": "float16", **EARLY}
    cache = TurboQuantCache(model, **options)
    model(IDS, cache=cache)
    cache.crop(-20)
    cache.save(FOLDER / "profiled.tqc")
    cache.profile.save(FOLDER / "profiled.tqp")


if __name__ == "__main__":
    from turboquant_c.hf._routing import Switch, _RoutedForward

    torch.set_grad_enabled(False)
    model = model_of("llama")
    cache = TurboQuantCache(model, window_dtype="float16", **EARLY)
    model(IDS[:, :150], cache=cache)
    cache.save(FOLDER / "sealed.tqc")
    keys = torch.from_numpy(cache.kv_caches[1][0].decode()[0])
    safetensors.torch.save_file({"keys": keys}, FOLDER / "sealed-keys.safetensors")
    model = model_of("qwen3_5_text")
    cache = TurboQuantCache(model)
    model(IDS[:, :9] * MASK[:, :9], attention_mask=MASK[:, :9], cache=cache)
    cache.save(FOLDER / "padded.tqc")
    (FOLDER / "wrapper.pickle").write_bytes(pickle.dumps(_RoutedForward(len, Switch(None))))
