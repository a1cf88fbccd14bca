"""A step: what is prepared once for the batch, and each layer's calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.config import get_current_vllm_config, get_layers_from_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl

import turboquant_c as tq

from ._failures import Faults
from ._groups import FIRST_WINDOW, GroupLayer, Pool, TableBuilder
from ._lending import Lender, Prompt, prompts_of
from ._support import check_engine, check_layer_arguments


def own_layers(config: Any) -> dict[str, Any]:
    """The model's layers on this rank that keep a cache."""
    layers = get_layers_from_vllm_config(config, AttentionLayerBase)
    return {name: x for name, x in layers.items() if not isinstance(x, GroupLayer)}


def attention_options(layer: Any) -> dict[str, Any]:
    """As `KVCache`, `PagedLayer` and `Profiler.measure` take them."""
    impl = layer.impl
    return {
        "scale": impl.scale,
        "softcap": impl.softcap,
        "sliding_window": layer.sliding_window,
        "sink_logits": None if impl.sinks is None else impl.sinks.tolist(),
    }


def placement() -> dict[str, Any]:
    if current_platform.is_cpu():
        return {"threads": torch.get_num_threads()}
    family = "hip" if current_platform.is_rocm() else "cuda"
    return {"backend": f"{family}:{torch.cuda.current_device()}"}


class Requests(NamedTuple):
    starts: torch.Tensor
    lengths: torch.Tensor
    prompts: list[Prompt]  # that a layer may lend
    starts_without_prompts: torch.Tensor


class RequestsBuilder(TableBuilder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Requests:
        batch, count = common_attn_metadata, common_attn_metadata.num_reqs
        # In a dummy batch all the tables point at block 0, so its requests are given no rows.
        is_real = batch.slot_mapping[:1] >= tq.PAGE_TOKENS
        starts = torch.mul(
            batch.query_start_loc[: count + 1], is_real, out=self._numbers[: count + 1]
        )
        prompts = prompts_of(batch)
        others = starts.clamp(max=prompts[0].rows.start) if prompts else starts
        return Requests(starts, batch.seq_lens[:count], prompts, others)


class PagedAttention(AttentionImpl):
    """`set_up_rank` fills in the rest, once the weights are loaded."""

    supports_dcp = False

    paged: tq.PagedLayer | None = None
    profile: tq.LayerProfile
    pages: Pool
    window: Pool
    faults: Faults
    lender: Lender | None

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: torch.Tensor | None = None,
        **others: object,
    ) -> None:
        self._config = get_current_vllm_config()
        check_engine(self._config)
        check_layer_arguments(alibi_slopes, attn_type, kv_sharing_target_layer_name, others)
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, scale, kv_cache_dtype
        self.softcap, self.sinks = logits_soft_cap or None, sinks
        self._copied_sinks: list[float] = []

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """It is called again if the weights are reloaded."""
        if self.sinks is not None:
            # `paged` has a copy, at an address that graphs have captured.
            if self.paged and self._copied_sinks != self.sinks.tolist():
                raise ValueError("tqc cannot take new sink logits in a running engine: restart it")
            self._copied_sinks = self.sinks.tolist()

    def forward(
        self,
        layer: object,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Requests | Callable[..., torch.Tensor] | None,
        output: torch.Tensor,
        **_: object,
    ) -> torch.Tensor:
        if attn_metadata is None:  # vLLM is measuring the memory that a step needs
            query.new_empty(self._scratch_bytes(query), dtype=torch.uint8)
            return output.zero_()
        if callable(attn_metadata):  # a profile is being measured
            return output.copy_(attn_metadata(query, key, value))

        assert self.paged is not None
        requests, batch = attn_metadata, self._batch(attn_metadata)
        if not (self.lender and requests.prompts):
            return self.paged.step(query, key, value, batch, out=output)
        self.paged.append(key, value, batch)
        if count := requests.prompts[0].rows.start:
            others = batch._replace(starts=requests.starts_without_prompts)
            self.paged.attend(query[:count], others, out=output[:count])
        for prompt in requests.prompts:
            output[prompt.rows] = self.lender.attend(prompt, query, key, value, batch)
        output[requests.prompts[-1].rows.stop :] = 0
        return output

    def _batch(self, requests: Requests) -> tq.PagedBatch:
        tables, by_request = get_forward_context().attn_metadata, self.faults.by_request
        has_pages = self.window.group.kind.pool == "window"
        return tq.PagedBatch(
            requests.starts,
            requests.lengths,
            self.pages.blocks(),
            tables[self.pages.group.name].blocks,
            self.window.blocks(),
            tables[self.window.group.name].blocks,
            resumed=tables[FIRST_WINDOW].resumed if has_pages else None,
            fault=self.faults.common if self.faults.common.is_cuda else None,
            faults=None if by_request is None else by_request[: len(requests.lengths)],
        )

    def _scratch_bytes(self, query: torch.Tensor) -> int:
        if self.paged is None:
            return 0
        requests = min(self._config.scheduler_config.max_num_seqs, len(query))
        entries = -(-self._config.model_config.max_model_len // tq.PAGE_TOKENS)
        own = self.paged.scratch_bytes(requests, len(query), self.num_heads, entries)
        return max(own, self.lender.scratch_bytes(query) if self.lender else 0)
