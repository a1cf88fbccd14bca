"""A quantized checkpoint gets the profile of the weights that it stands for."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from served_models import TinyModel, assert_same_profile, byte_tokenizer, generate, random_prompt
from vllm.model_executor.kernels import linear
from vllm.platforms import PlatformEnum

from turboquant_c import hf

GROUP = 64
SHIFTS = torch.arange(0, 32, 4, dtype=torch.int32)
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
FP8 = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}


class Unpacking(linear.MPLinearKernel):
    """Stands in for vLLM's compiled kernels, which get AWQ's weights in GPTQ's layout."""

    get_min_capability = classmethod(lambda cls: 0)
    can_implement = classmethod(lambda cls, config: (True, None))

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None):
        words, scales, _ = self._get_weight_params(layer)
        codes = (words[:, None] >> SHIFTS[:, None] & 15).flatten(0, 1)
        return (x.float() @ ((codes - 8) * scales.repeat_interleave(GROUP, 0)).float()).to(x.dtype)


def packed(codes, order=slice(None)):
    return (codes.unflatten(1, (-1, 8))[..., order] << SHIFTS).sum(-1).int()


def quantize(method, weight):
    """Rounds the matrix in place, and gives its tensors in a checkpoint."""
    if method == "compressed-tensors":
        codes = (weight * 64).to(torch.float8_e4m3fn)
        weight.copy_(codes.float() / 64)
        return {"weight": codes, "weight_scale": torch.full((len(codes), 1), 1 / 64)}
    scales = 2 ** (weight.T.unflatten(0, (-1, GROUP)).abs().amax(1) / 7).log2().ceil()
    codes = (weight.T / scales.repeat_interleave(GROUP, 0)).round().int() + 8
    weight.copy_(((codes - 8) * scales.repeat_interleave(GROUP, 0)).T)
    words = packed(codes, AWQ_ORDER) if method == "awq" else packed(codes.T).T.contiguous()
    zeros = packed(torch.full(scales.shape, 8 if method == "awq" else 7))
    tensors = {"qweight": words, "qzeros": zeros, "scales": scales.half().contiguous()}
    groups = torch.arange(len(codes), dtype=torch.int32) // GROUP
    return tensors if method == "awq" else tensors | {"g_idx": groups}


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("awq", {"bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}),
        ("gptq", {"bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}),
        (
            "compressed-tensors",
            {"format": "float-quantized", "config_groups": {"all": FP8}, "ignore": ["lm_head"]},
        ),
    ],
    ids=["AWQ", "GPTQ", "FP8"],
)
def test_it_is_measured_as_it_is_loaded(method, settings, tmp_path, kept, monkeypatch, rng):
    tiny = TinyModel(tmp_path, "qwen3")
    tensors = tiny.model.state_dict()
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts = quantize(method, tensors.pop(name))
        tensors |= {name.removesuffix("weight") + part: x for part, x in parts.items()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    config, added = Path(tmp_path, "config.json"), {"quant_method": method, **settings}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": added}))

    monkeypatch.setitem(linear._POSSIBLE_KERNELS, PlatformEnum.CPU, [Unpacking])
    with tiny.engine(dtype="float16", additional_config={}) as llm:
        (output,) = generate(llm, [random_prompt(rng, 400)], 2)
    assert output.outputs[0].finish_reason == "length"
    assert_same_profile(kept(), hf.measure_profile(tiny.model, byte_tokenizer()), tolerance=0.02)
