"""A second implementation of docs/format.md in numpy, which shares no code with the library.

The codec and the pages are exact to the bit. Attention is float64, with the documented accuracy
bound as an assertion.
"""

from .accuracy import assert_accurate, assert_attention_accurate, assert_same_bits, rms
from .arithmetic import FLOATS, RefusedError
from .attention import attention
from .codec import FORMATS, dequantize, dot, quantize, row_bytes
from .guard import observe_queries, seal_page
from .pages import PAGE_TOKENS, Page, decode_tiled, replace_tiled_rows, seal_tiled
from .row_pages import RowPage, decode_row_page, migrate_row_page

__all__ = [
    "FLOATS",
    "FORMATS",
    "PAGE_TOKENS",
    "Page",
    "RefusedError",
    "RowPage",
    "assert_accurate",
    "assert_attention_accurate",
    "assert_same_bits",
    "attention",
    "decode_row_page",
    "decode_tiled",
    "dequantize",
    "dot",
    "migrate_row_page",
    "observe_queries",
    "quantize",
    "replace_tiled_rows",
    "rms",
    "row_bytes",
    "seal_page",
    "seal_tiled",
]
