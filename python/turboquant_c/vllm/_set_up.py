"""Gives each attention layer of a rank its heads' profile, and its place in vLLM's blocks."""

from dataclasses import replace
from typing import Any, Literal

from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.models.utils import extract_layer_index

import turboquant_c as tq

from ._attention import PagedAttention, attention_options, own_layers, placement
from ._failures import Faults
from ._groups import GroupLayer, Pool
from ._lending import Lender
from ._metrics import Served
from ._packing import Kind, Packing, Share, pack
from ._prefixes import HOT_WINDOW, SINK_TOKENS, seals
from ._profile import common_profile
from ._ranks import Ranks
from ._support import check_layer

logger = init_logger("vllm.turboquant_c")  # under that name, it shows in vLLM's log


def set_up_rank(worker: Any) -> Served:
    """Every rank has to call this, as they agree on a profile and a size of block."""
    config, runner = worker.vllm_config, worker.model_runner
    layers, ranks = own_layers(config), Ranks(config)
    faults = Faults(runner.device, runner.max_num_tokens)  # padded requests included
    with set_current_vllm_config(config):
        for name, layer in layers.items():
            check_layer(config, name, layer, PagedAttention)
        profile = common_profile(runner, layers, ranks)
        for name, layer in layers.items():
            layer.impl.profile = _own_heads(profile, name, layer)
            layer.impl.paged = tq.PagedLayer(
                layer.impl.profile,
                sink_tokens=SINK_TOKENS,
                hot_window=HOT_WINDOW,
                window_dtype=layer.dtype,
                **attention_options(layer),
                **placement(),
            )
            layer.impl.faults, layer.impl.lender = faults, Lender.of(layer)
    faults.watch(runner)
    packing = _share_blocks(config, list(layers.values()), ranks)

    tokens = config.model_config.max_model_len
    logger.info_once(
        "tqc: pages take %.2f bits a value. While it decodes, a request of %d tokens holds about "
        "%.1f MiB on each rank.",
        profile.bits_per_value,
        tokens,
        packing.request_bytes(tokens) / 2**20,
    )
    heads = sum(x.num_kv_heads for x in layers.values() if seals(x.sliding_window))
    return Served(profile.bits_per_value, heads)


def _share_blocks(config: Any, layers: list[Any], ranks: Ranks) -> Packing:
    shares = [share for x in layers for share in shares_of(x.impl.paged, x.sliding_window)]
    packing = pack(ranks.from_all(shares), config.model_config.max_model_len)
    groups = {group: GroupLayer(group, packing.block_bytes) for group in packing.groups}
    config.compilation_config.static_forward_context.update({x.name: x for x in groups.values()})
    pools = (
        Pool(groups[place.group], place.offset, share.nbytes)
        for place, share in zip(packing.places(shares), shares, strict=True)
    )
    for layer in layers:
        layer.impl.pages, layer.impl.window = next(pools), next(pools)
        # vLLM then gives the layer metadata, but no cache of its own.
        layer.kv_sharing_target_layer_name = layer.impl.pages.group.name
    return packing


def shares_of(paged: tq.PagedLayer, sliding_window: int | None) -> tuple[Share, Share]:
    """Of its pages, and of its window."""
    exact: Literal["window", "history"] = "window" if seals(sliding_window) else "history"
    return (
        Share(paged.page_block_bytes, Kind("pages", sliding_window)),
        Share(paged.window_block_bytes, Kind(exact, paged.window_tokens)),
    )


def _own_heads(profile: tq.Profile, name: str, layer: Any) -> tq.LayerProfile:
    index, ranks = extract_layer_index(name), get_tp_group()
    whole = dict(enumerate(profile.layers)).get(index)
    if whole is None:
        raise ValueError(f"the profile of {profile.model} has no entry for {name}")
    # With more ranks than heads, neighbouring ranks hold copies of one.
    shape = max(whole.kv_heads // ranks.world_size, 1), whole.head_dim, whole.value_dim
    if shape != (own := (layer.num_kv_heads, layer.head_size, layer.head_size_v)):
        raise ValueError(
            f"the profile is for another model ({profile.model}): on each rank it gives {name} "
            f"the shape {shape}, as KV heads, key size and value size, not {own}"
        )
    first = ranks.rank_in_group * whole.kv_heads // ranks.world_size
    return replace(whole, heads=whole.heads[first : first + layer.num_kv_heads])
