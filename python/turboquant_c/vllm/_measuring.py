"""Measuring a profile on the model that the workers have loaded, however it is stored or split."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.utils import extract_layer_index
from vllm.sequence import IntermediateTensors

import turboquant_c as tq

from .._native.library import lib
from .._profiles.pairing import pairing_of_shift
from ._attention import attention_options, placement
from ._ranks import Ranks

_PROBED_TOKENS = 64


class _Recorder:
    """Stands in for one layer's attention, and keeps what it is given in main memory."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._cache = tq.KVCache(
            layer.num_kv_heads,
            layer.head_size,
            value_dim=layer.head_size_v,
            min_tokens=lib.TQ_MAX_TOKENS,  # so that it is exact
            window_dtype=layer.dtype,
            **attention_options(layer),
            **placement(),
        )
        self._queries: list[torch.Tensor] = []
        self._keys: list[torch.Tensor] = []
        self._probed: list[torch.Tensor] = []

    def attend(self, *rows: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.transpose(0, 1) for x in rows)
        self._queries.append(q.to("cpu", copy=True))
        self._keys.append(k.to("cpu", copy=True))
        return self._cache.step(q, k, v).transpose(0, 1)

    def probe(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """Each token sees only itself, so its position changes nothing but how RoPE turns it."""
        self._probed.append(k.flatten(0, 1).to("cpu", torch.float32, copy=True))
        return v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)

    def result(self) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        options = attention_options(self._layer) | {"value_dim": self._layer.head_size_v}
        if pairing := pairing_of_shift(*self._probed):
            options |= pairing.options
        return torch.cat(self._queries, dim=1), torch.cat(self._keys, dim=1), options


@torch.inference_mode()  # type: ignore[untyped-decorator]
def measure(
    runner: Any, layers: dict[str, Any], ranks: Ranks, model: tq.ModelIdentity, tokens: list[int]
) -> tq.Profile | None:
    """Every rank has to call this, and the first gets the profile."""
    recorders = {name: _Recorder(layer) for name, layer in layers.items()}
    ids = torch.tensor(tokens, dtype=torch.int32, device=runner.device)
    positions = torch.arange(len(ids), device=runner.device)
    most = runner.max_num_tokens

    read = partial(_read, runner, {name: x.attend for name, x in recorders.items()})
    for chunk in zip(ids.split(most), positions.split(most), strict=True):
        read(*chunk)
    probe = partial(_read, runner, {name: x.probe for name, x in recorders.items()})
    spread = positions[:: len(ids) // _PROBED_TOKENS][-min(_PROBED_TOKENS, most) :].contiguous()
    probe(ids[spread], torch.zeros_like(spread))
    probe(ids[spread], spread)

    own = {extract_layer_index(name): recorder for name, recorder in recorders.items()}
    indices = sorted({index for part in ranks.from_all(list(own)) for index in part})
    depth = max(runner.model_config.get_total_num_hidden_layers(), indices[-1] + 1)
    profiler = tq.Profiler(depth, model) if ranks.is_first else None
    for index in indices:
        parts = ranks.to_first(own[index].result() if index in own else None)
        if profiler:
            _measure_layer(profiler, index, [part for part in parts if part])
    return profiler.profile() if profiler else None


def _read(
    runner: Any,
    attention: dict[str, Callable[..., torch.Tensor]],
    ids: torch.Tensor,
    positions: torch.Tensor,
) -> None:
    """One pass through this rank's part of the model, not compiled, and with no adapter."""
    stages, config, count = get_pp_group(), runner.vllm_config, len(ids)
    if config.model_config.uses_mrope:
        positions = positions.repeat(config.model_config.mrope_num_dims, 1)
    received = None if stages.is_first_rank else IntermediateTensors(stages.recv_tensor_dict())
    with (
        runner.maybe_dummy_run_with_lora(
            config.lora_config,
            np.array([count], np.int32),
            num_sampled_tokens=None,
            num_active_loras=0,
        ),
        set_forward_context(attention, config, num_tokens=count, skip_compiled=True),
    ):
        output = runner.model(
            input_ids=ids, positions=positions, intermediate_tensors=received, inputs_embeds=None
        )
    if not stages.is_last_rank:
        stages.send_tensor_dict(output.tensors)


def _measure_layer(profiler: tq.Profiler, index: int, parts: list[Any]) -> None:
    queries, keys, options = zip(*parts[: get_tp_group().world_size], strict=True)
    if len(keys[0]) == 1:  # with more ranks than KV heads, neighbouring ranks hold copies of one
        first = keys[0].float()
        copies = sum(bool((x - first).norm() <= first.norm() / 64) for x in keys)
        keys = keys[::copies]
    whole = dict(options[0])
    if whole["sink_logits"] is not None:
        whole["sink_logits"] = [logit for part in options for logit in part["sink_logits"]]
    profiler.measure(index, torch.cat(queries), torch.cat(keys), **whole)
