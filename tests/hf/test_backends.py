"""The adapter on each back end, and with the model itself on a GPU."""

import pytest
import torch
from noisy_pages import error_of
from tiny_models import (
    EARLY,
    KINDS,
    LOSSLESS,
    assert_same_generation,
    build,
    generate,
    left_padded,
    logits_in_chunks,
    relative_error,
    stored,
    tiny,
    tokenizer,
    tokens,
)

from turboquant_c.hf import TurboQuantCache, enable, measure_profile

on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")


def test_named_backend_serves_a_model_on_the_cpu(backend):
    model, ids = tiny("gpt_oss"), tokens(150)
    cache = TurboQuantCache(model, backend=backend, keys="tq8", values="tq8", **EARLY)
    logits = logits_in_chunks(model, ids, cache, [148, 1, 1])
    assert cache.kv_caches[1][0].backend == backend
    assert relative_error(logits, model(ids).logits) < error_of(model, "tq8", ids)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_profile_arrives_late_on_any_backend(backend, dtype):
    model, ids = build("llama", max_position_embeddings=300).to(dtype), tokens(146)
    if backend in ("cuda", "hip") and torch.cuda.is_available():
        model, ids = model.cuda(), ids.cuda()
    with enable(model, tokenizer, backend=backend, **EARLY):
        late = model.generate(ids, max_new_tokens=5, return_dict_in_generate=True).cache
    early = TurboQuantCache(model, profile=late.profile, backend=backend, **EARLY)
    model.generate(ids, max_new_tokens=5, cache=early)
    assert late.profile == measure_profile(model, tokenizer)
    assert sum(late.kv_caches[0][0].report()[0].key_pages.values()) == 1
    assert stored(late)[0] == stored(early)[0]  # later layers depend on attention's rounding


@on_gpu
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prefill_chunk_size": 64}], ids=str)
@pytest.mark.parametrize("name", KINDS)
def test_cache_follows_the_model_to_a_gpu(name, options):
    model = build(name).cuda()
    inputs = {name: part.cuda() for name, part in left_padded([160, 90]).items()}
    cache = TurboQuantCache(model, **LOSSLESS)
    ours = generate(model, inputs, cache, **options)
    assert_same_generation(ours, generate(model, inputs, **options))
    assert {rows[0].backend for rows in cache.kv_caches.values()} <= {"cuda", "hip"}


@on_gpu
def test_prompt_cache_moves_from_the_cpu_to_a_gpu(tmp_path):
    model, ids = build("qwen3_5_text"), tokens(200)
    cache = TurboQuantCache(model, **EARLY)
    model(ids[:, :190], cache=cache)
    cache.save(tmp_path / "prompt.tqc")
    expected = model(ids[:, 190:], cache=cache).logits
    limit = 2 * error_of(model, "tq3", ids, last=10) / 8  # each side's accuracy bound
    loaded = TurboQuantCache.load(tmp_path / "prompt.tqc", model.cuda())
    logits = model(ids[:, 190:].cuda(), cache=loaded).logits.cpu()
    assert relative_error(logits, expected) < limit
