"""What cannot be served, beyond what vLLM finds out from the back end's own answers."""

from collections.abc import Mapping
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager

from turboquant_c_vllm import CACHE_DTYPE

from .._native.context import require_module

_DRAFTS_WITHOUT_A_MODEL = ("ngram", "ngram_gpu", "suffix")


class UnsupportedError(ValueError):
    def __str__(self) -> str:
        return f"--kv-cache-dtype {CACHE_DTYPE} cannot serve {self.args[0]}"


def _refuse_any(causes: Mapping[str, object]) -> None:
    for cause, applies in causes.items():
        if applies:
            raise UnsupportedError(cause)


def check_engine(config: Any) -> None:
    if current_platform.is_cuda_alike():
        require_module("hip" if current_platform.is_rocm() else "cuda")
    cache, drafts = config.cache_config, config.speculative_config
    _refuse_any(
        {
            f"the platform {current_platform.device_name}": not (
                current_platform.is_cuda_alike() or current_platform.is_cpu()
            ),
            "a model with recurrent layers": config.model_config.is_hybrid,
            "a draft model, which has no profile: use n-gram speculation": (
                drafts and drafts.method not in _DRAFTS_WITHOUT_A_MODEL
            ),
            "--disable-hybrid-kv-cache-manager, under which exact tokens are never freed": (
                config.scheduler_config.disable_hybrid_kv_cache_manager
            ),
            "--kv-cache-dtype-skip-layers: the profile already widens the layers that need it": (
                cache.kv_cache_dtype_skip_layers
            ),
            "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
        }
    )


def check_layer_arguments(
    alibi_slopes: object, attention_type: str, shared: str | None, others: Mapping[str, object]
) -> None:
    _refuse_any(
        {
            "ALiBi": alibi_slopes is not None,
            f"attention of the type {attention_type}": attention_type != "decoder",
            "layers that read another layer's keys and values": shared,
            **{f"attention with {name}": value is not None for name, value in others.items()},
        }
    )


def check_layer(config: Any, name: str, layer: Any, implementation: type) -> None:
    """A subclass may bring masks or a manager of its own, as chunked local attention does."""
    if not (
        type(getattr(layer, "impl", None)) is implementation
        and layer.get_attn_backend().get_builder_cls().__module__.startswith(__package__)
        and layer.get_kv_cache_config(config).manager_cls
        in (FullAttentionManager, SlidingWindowManager)
    ):
        backend = layer.get_attn_backend().__name__
        raise UnsupportedError(f"{name}, a {type(layer).__name__} on {backend}")
