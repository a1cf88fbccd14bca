"""KV caches at 3 or 4 bits a value, with attention straight on the compressed blocks."""

from . import _released_names
from ._kv_cache.batch import batch_nbytes, step_batch
from ._kv_cache.cache import HeadReport, KVCache
from ._kv_cache.options import CacheOptions, estimate_cache_bytes
from ._native.context import BackendInfo, backend_info, backends
from ._native.device import DeferredErrors
from ._native.formats import FormatInfo, format_info, formats, row_bytes
from ._native.installation import get_cmake_dir, get_include, get_library_dir, get_pkgconfig_dir
from ._native.library import (
    ABI_VERSION,
    FORMAT_VERSION,
    PAGE_TOKENS,
    VERSION,
    BackendUnavailableError,
    CacheFileError,
    CacheStateError,
    DeviceError,
)
from ._paged.batch import PagedBatch
from ._paged.layer import PagedLayer
from ._profiles.finding import find_profile
from ._profiles.identity import ModelIdentity
from ._profiles.layer import HeadProfile, LayerProfile
from ._profiles.measuring import Profiler, measuring_tokens
from ._profiles.profile import Profile
from ._stateless.attention import attention
from ._stateless.codec import Quantized, dequantize, dot, quantize
from ._stateless.guarded_pages import QueryStatistics, observe_queries, seal_page
from ._stateless.merge import merge
from ._stateless.pages import Page, PageHead, TiledHead, TiledPage, tiled_page_bytes
from ._stateless.tiled_pages import decode_tiled, replace_tiled_rows, seal_tiled

__version__ = VERSION

__all__ = [
    "ABI_VERSION",
    "FORMAT_VERSION",
    "PAGE_TOKENS",
    "BackendInfo",
    "BackendUnavailableError",
    "CacheFileError",
    "CacheOptions",
    "CacheStateError",
    "DeferredErrors",
    "DeviceError",
    "FormatInfo",
    "HeadProfile",
    "HeadReport",
    "KVCache",
    "LayerProfile",
    "ModelIdentity",
    "Page",
    "PageHead",
    "PagedBatch",
    "PagedLayer",
    "Profile",
    "Profiler",
    "Quantized",
    "QueryStatistics",
    "TiledHead",
    "TiledPage",
    "attention",
    "backend_info",
    "backends",
    "batch_nbytes",
    "decode_tiled",
    "dequantize",
    "dot",
    "estimate_cache_bytes",
    "find_profile",
    "format_info",
    "formats",
    "get_cmake_dir",
    "get_include",
    "get_library_dir",
    "get_pkgconfig_dir",
    "measuring_tokens",
    "merge",
    "observe_queries",
    "quantize",
    "replace_tiled_rows",
    "row_bytes",
    "seal_page",
    "seal_tiled",
    "step_batch",
    "tiled_page_bytes",
]

_released_names.alias_first_modules({name: globals()[name] for name in __all__})
_released_names.publish(globals()[name] for name in __all__)
