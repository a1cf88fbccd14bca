"""A long step through torch's own attention, which on an NVIDIA GPU passes our prefill.

The cache's tokens are expanded into a bounded scratch, block by block, and the parts are merged by
their log-sum-exp. The new tokens see each other exactly, since they are stored last.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend

from .._native.library import PAGE_TOKENS
from .cache import KVCache

# (q, k, v, is_causal=, scale=) gives the output and the log-sum-exp, and perhaps more.
Kernel = Callable[..., tuple[torch.Tensor, ...]]

LEAST_TOKENS = 256  # which share the cost of expanding, and of a few launches for each layer
# cuDNN builds a plan for each shape. Steps of this many query rows a KV head give it few.
LEAST_ROWS_FOR_CUDNN = 8192
SCRATCH_BYTES = 64 << 20

_aten = torch.ops.aten


def _cudnn(*qkv: torch.Tensor, **options: object) -> tuple[torch.Tensor, ...]:
    return tuple(_aten._scaled_dot_product_cudnn_attention(*qkv, None, True, **options))


# torch's public attention keeps the log-sum-exp to itself.
_KERNELS: dict[tuple[str, int], Kernel] = {
    ("cuda", int(SDPBackend.CUDNN_ATTENTION)): _cudnn,
    ("cuda", int(SDPBackend.FLASH_ATTENTION)): _aten._scaled_dot_product_flash_attention,
    ("cpu", int(SDPBackend.FLASH_ATTENTION)): _aten._scaled_dot_product_flash_attention_for_cpu,
}


def is_long(q: torch.Tensor) -> bool:
    """Whether a step of [batch, heads, n, dim] is one to hand to torch."""
    if not q.is_cuda or torch.version.hip:  # on ROCm, the log-sum-exp's base depends on the version
        return False
    return bool(q.shape[2] >= LEAST_TOKENS)


def kernel_for(cache: KVCache, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Kernel | None:
    """The one that torch would choose, if it computes what the cache does."""
    options = cache.options
    if getattr(torch, options["window_dtype"]) != q.dtype:
        return None
    if any(options.get(name) is not None for name in ("softcap", "sliding_window", "sink_logits")):
        return None
    if q.shape[3] % 8 or len(cache) == 1:  # which its kernels do not take
        return None
    choice = torch._fused_sdp_choice(q, k, v, is_causal=True, enable_gqa=True)
    is_short = q.shape[1] * q.shape[2] < LEAST_ROWS_FOR_CUDNN * k.shape[1]
    if is_short and can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, True, True)):
        choice = int(SDPBackend.FLASH_ATTENTION)
    return _KERNELS.get((q.device.type, choice))


def _block_edges(cache: KVCache, itemsize: int) -> list[int]:
    """They fall between pages, and leave no block shorter than one unless the cache is."""
    page_bytes = PAGE_TOKENS * cache.kv_heads * (cache.head_dim + cache.value_dim) * itemsize
    block = max(SCRATCH_BYTES // page_bytes, 1) * PAGE_TOKENS
    inner = range(cache.options["sink_tokens"] + block, len(cache) - PAGE_TOKENS + 1, block)
    return [0, *inner, len(cache)] if len(cache) else []


@torch.no_grad()  # type: ignore[untyped-decorator]
def step(
    kernel: Kernel,
    cache: KVCache,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    draft: bool = False,
) -> torch.Tensor:
    """As `cache.step`, for [1, heads, n, dim]."""

    def attend(*kv: torch.Tensor, is_causal: bool) -> tuple[torch.Tensor, torch.Tensor]:
        output, lse, *_ = kernel(q, *kv, is_causal=is_causal, scale=scale)
        return output, lse.reshape(*q.shape[:3], 1)

    scale = cache.options["scale"]
    output, lse = attend(k, v, is_causal=True)
    for first, end in pairwise(_block_edges(cache, q.element_size())):
        kv = [x.new_empty(1, cache.kv_heads, end - first, x.shape[3]) for x in (k, v)]
        cache.decode(first, end - first, out=(kv[0][0], kv[1][0]))
        part, part_lse = attend(*kv, is_causal=False)
        del kv  # so that the next block takes its memory
        output = output.float().lerp_(part.float(), torch.sigmoid(part_lse - lse))
        lse = torch.logaddexp(lse, part_lse)
    cache.append(k, v, q, draft=draft)
    return output
