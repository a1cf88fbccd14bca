"""An attention back end for vLLM, which serves from compressed pages. See docs/vllm.md.

vllm serve MODEL --kv-cache-dtype tqc --attention-backend CUSTOM
"""

from turboquant_c_vllm import naming_changes

with naming_changes():
    from ._backend import TurboQuantBackend

__all__ = ["TurboQuantBackend"]
