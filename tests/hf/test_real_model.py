"""SmolLM2-135M-Instruct from end to end. The first run downloads it, which is 270 MB."""

import os

import pytest
from transformers import AutoTokenizer

from turboquant_c.hf import TurboQuantCache, enable
from turboquant_c.measure.loading import ModelSource
from turboquant_c.measure.quality import evaluate
from turboquant_c.measure.samples import cut_samples
from turboquant_c.measure.settings import Setting
from turboquant_c.measure.text import default_text
from turboquant_c.measure.torch_runner import TorchRunner

SOURCE = ModelSource("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def model():
    try:
        return SOURCE.model()
    except ValueError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def test_answers_from_a_compressed_page_of_a_saved_prompt(model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SOURCE.name)
    notes = f"The password of the archive is marmalade 7291.\n\n{default_text()[:2000]}\n\n"
    prompt = tokenizer(notes, return_tensors="pt")
    cache = TurboQuantCache(model, min_tokens=0)
    model(**prompt, cache=cache, logits_to_keep=1)
    assert all(head.key_pages for (row,) in cache.kv_caches.values() for head in row.report())
    cache.save(tmp_path / "notes.tqc")

    cache = TurboQuantCache.load(tmp_path / "notes.tqc", model)
    question = tokenizer(notes + "The password of the archive is", return_tensors="pt")
    assert cache.crop_to_prefix(**question) >= prompt["input_ids"].shape[1] - 1
    answer = model.generate(**question, cache=cache, max_new_tokens=10, do_sample=False)
    assert "marmalade 7291" in tokenizer.decode(answer[0, -10:])


def test_the_switch_finds_its_own_tokenizer_and_recalls_through_a_profile(model):
    notes = f"The password of the archive is marmalade 7291.\n\n{default_text()[:2000]}\n\n"
    tokenizer = AutoTokenizer.from_pretrained(SOURCE.name)
    question = tokenizer(notes + "The password of the archive is", return_tensors="pt")
    with enable(model, min_tokens=0):
        output = model.generate(**question, max_new_tokens=10, return_dict_in_generate=True)
    assert "marmalade 7291" in tokenizer.decode(output.sequences[0, -10:])
    for index, (row,) in output.cache.kv_caches.items():
        widths = [head.keys for head in output.cache.profile.layers[index].heads]
        assert [next(iter(head.key_pages)) for head in row.report()] == widths


def test_default_setting_is_safe_and_plain_blocks_are_not(model):
    tokenizer, tasks = SOURCE.tokenizer(), ["text", "recall"]
    prose = tokenizer.encode(default_text(), 768)
    samples = cut_samples(prose, [], 768, tasks, tokenizer.encode_all)
    settings = [Setting.parse("tq3,min_tokens=0"), Setting.parse("tq3,plain")]
    default, plain = evaluate(TorchRunner(model), samples, settings)
    assert (default.verdict, plain.verdict) == ("safe", "unsafe")
    assert round(default.key_bits) == 3  # so the guard has not simply widened everything
