"""How many requests vLLM holds, and how many prompt tokens it reuses, with each type of cache.

It needs only a model's shape, or its profile: vLLM's own block manager is given made-up requests.
FP8 counts as twice the blocks of bfloat16.

    python -m tools.benchmarks.vllm_blocks --layers 32 --kv-heads 8 --head-dim 128
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, repeat
from random import Random
from typing import Any

import torch
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.request import Request

import turboquant_c as tq
from turboquant_c.vllm._groups import GroupLayer
from turboquant_c.vllm._packing import pack
from turboquant_c.vllm._set_up import shares_of

LONGEST = 32768
CHUNK_TOKENS = 2048
STOCK_BLOCK_TOKENS = 16
STAGGER = 53  # so that requests end at every point of their last page


def stock_groups(layers: list[tq.LayerProfile]) -> list[Any]:
    configs = {
        str(index): FullAttentionManager.layer_config(
            AttentionSpec(
                block_size=STOCK_BLOCK_TOKENS,
                num_kv_heads=layer.kv_heads,
                head_size=layer.head_dim,
                head_size_v=layer.value_dim,
                dtype=torch.bfloat16,
            )
        )
        for index, layer in enumerate(layers)
    }
    return [KVCacheGroup.from_layers(configs)]


def compressed_groups(
    layers: list[tq.LayerProfile], tokens: int, sliding_windows: Sequence[int | None] = ()
) -> list[Any]:
    paged = [tq.PagedLayer(layer, window_dtype="bfloat16") for layer in layers]
    shares = map(shares_of, paged, sliding_windows or repeat(None))
    packing = pack([[share for pair in shares for share in pair]], tokens)
    groups = [GroupLayer(group, packing.block_bytes) for group in packing.groups]
    return [KVCacheGroup.from_layers({x.name: x.get_kv_cache_config(None)}) for x in groups]


def requests_that_fit(groups: list[Any], memory: int, tokens: int) -> int:
    blocks, block_tokens = memory // groups[0].page_size_bytes, groups[0].block_size
    config = KVCacheConfig(blocks + 1, [], groups)  # the first is never handed out
    manager = KVCacheManager(config, tokens, block_tokens, block_tokens, enable_caching=False)
    for held in count():
        length = max(tokens - held * STAGGER % tq.PAGE_TOKENS, 2)
        request = Request(str(held), [0] * length, SamplingParams(), None)
        for end in *range(CHUNK_TOKENS, length - 1, CHUNK_TOKENS), length - 1, length:
            if manager.allocate_slots(request, end - request.num_computed_tokens) is None:
                return held
            request.num_computed_tokens = end
    raise AssertionError("memory is finite")


class Blocks:
    """Serves one request at a time, with vLLM's default prefix caching."""

    def __init__(self, groups: list[Any], memory: int) -> None:
        blocks, tokens = memory // groups[0].page_size_bytes, groups[0].block_size
        config = KVCacheConfig(blocks + 1, [], groups, prefix_cache_retention_interval=0)
        self.manager = KVCacheManager(config, LONGEST, tokens, tokens)
        init_none_hash(sha256)
        self._hasher = get_request_block_hasher(tokens, sha256)
        self.computed: list[int] = []  # of each prompt's tokens
        self._asked = 0

    @property
    def hit_rate(self) -> float:
        return 1 - sum(self.computed) / self._asked

    def ask(self, prompt: list[int], answer: list[int]) -> None:
        sampling = SamplingParams(max_tokens=len(answer))
        request = Request("", list(prompt), sampling, None, block_hasher=self._hasher)
        blocks, hit, request.shared_prefix_boundary = self.manager.get_computed_blocks(request)
        self.step(request, min(CHUNK_TOKENS, len(prompt) - hit), hit, blocks)
        while left := len(prompt) - request.num_computed_tokens:
            self.step(request, min(CHUNK_TOKENS, left))
        for first in range(0, len(answer) - 1, STOCK_BLOCK_TOKENS):
            request.append_output_token_ids(answer[:-1][first : first + STOCK_BLOCK_TOKENS])
            self.step(request, request.num_tokens - request.num_computed_tokens)
        self.manager.free(request)
        self.computed.append(len(prompt) - hit)
        self._asked += len(prompt)

    def step(self, request: Any, tokens: int, hit: int = 0, blocks: Any = None) -> None:
        if self.manager.allocate_slots(request, tokens, hit, blocks) is None:
            raise SystemExit("a request does not fit in that memory")
        request.num_computed_tokens += hit + tokens


def text(draw: Random, tokens: int) -> list[int]:
    return draw.choices(range(50_000), k=tokens)


def chats(number: int, first: int, turns: int, answer: int, blocks: Blocks, draw: Random) -> None:
    histories = [text(draw, first + draw.randrange(tq.PAGE_TOKENS)) for _ in range(number)]
    for _ in range(turns):
        for history in draw.sample(histories, number):
            history += text(draw, 60)
            blocks.ask(history, reply := text(draw, answer))
            history += reply


def questions(blocks: Blocks, draw: Random) -> None:
    document = text(draw, 16_000)
    for _ in range(2):
        blocks.ask(document + text(draw, 200), text(draw, 100))


WORKLOADS: dict[str, tuple[Callable[[Blocks, Random], None], int]] = {  # and GiB for the cache
    "two questions on a 16K document": (questions, 64),
    "a chat of 8 turns": (partial(chats, 1, 1000, 8, 500), 64),
    "120 short chats in 8 GiB": (partial(chats, 120, 500, 5, 200), 8),
    "20 chats from 4K in 8 GiB": (partial(chats, 20, 4000, 5, 200), 8),
    "40 chats from 4K in 8 GiB": (partial(chats, 40, 4000, 5, 200), 8),
}


def print_capacity(layers: list[tq.LayerProfile], memory: int, lengths: list[int]) -> None:
    print("| tokens a request | requests in bfloat16 | in FP8 | with tqc |\n|---|---|---|---|")
    for tokens in lengths:
        stock = (requests_that_fit(stock_groups(layers), n * memory, tokens) for n in (1, 2))
        ours = requests_that_fit(compressed_groups(layers, tokens), memory, tokens)
        print("|", " | ".join(f"{x:,}" for x in (tokens, *stock, ours)), "|")


def print_hits(layers: list[tq.LayerProfile]) -> None:
    stock, ours = stock_groups(layers), compressed_groups(layers, LONGEST)
    print("| prompt tokens computed (and reused) | bfloat16 | FP8 | tqc |\n|---|---|---|---|")
    for name, (workload, gib) in WORKLOADS.items():
        cells = [name]
        for groups, memory in (stock, gib << 30), (stock, gib << 31), (ours, gib << 30):
            workload(blocks := Blocks(groups, memory), Random(0))
            cells.append(f"{sum(blocks.computed):,} ({blocks.hit_rate:.0%})")
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--profile", help="a file, in place of the shape and the width")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--kv-heads", type=int, default=8)
    parser.add_argument("--head-dim", type=int, default=128)
    parser.add_argument("--width", default="tq3", help="of every head")
    parser.add_argument("--gib", type=float, default=64, help="the memory for the cache")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 2048, 8192, 32768])
    parser.add_argument("--hits", action="store_true", help="prefix hits, in place of capacity")
    arguments = parser.parse_args()

    if arguments.profile:
        layers = [layer for layer in tq.Profile.load(arguments.profile).layers if layer]
    else:
        head = tq.HeadProfile(arguments.width, arguments.width, (1.0,) * arguments.head_dim)
        layer = tq.LayerProfile((head,) * arguments.kv_heads, arguments.head_dim)
        layers = [layer] * arguments.layers
    if arguments.hits:
        print_hits(layers)
    else:
        print_capacity(layers, int(arguments.gib * 2**30), arguments.tokens)


if __name__ == "__main__":
    main()
