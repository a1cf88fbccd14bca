"""The served model's profile: named in --additional-config, kept from before, or measured now."""

import copy
import os
from typing import Any

from vllm.logger import init_logger
from vllm.tokenizers import cached_tokenizer_from_config

import turboquant_c as tq
from turboquant_c_vllm import CACHE_DTYPE

from .._profiles.finding import AUTO
from ._identity import identity, weights_digest
from ._measuring import measure
from ._ranks import Ranks

logger = init_logger("vllm.turboquant_c")

_OPTIONS = ("profile", "bits")
_ADVICE = f"""name one with --additional-config '{{"{CACHE_DTYPE}": {{"profile": "FILE"}}}}'"""


def common_profile(runner: Any, layers: dict[str, Any], ranks: Ranks) -> tq.Profile:
    """The first rank finds it for all. If it has to measure one, it calls the others to help.

    vLLM hears from the first rank first, so an error here stops the ranks that wait.
    """
    config = runner.vllm_config
    path, bits = _read_options(config.additional_config)
    digests = ranks.to_first(weights_digest(runner.get_model()))
    if not ranks.is_first:
        while True:
            if isinstance(news := ranks.from_first(None), tq.Profile):
                return news
            measure(runner, layers, ranks, *news)

    model = identity(config, digests, reads_files=path != AUTO)
    tokens = _measuring_tokens(config.model_config, path)
    model = model.with_tokens(tokens) if tokens else model

    def measured() -> tq.Profile:
        if config.parallel_config.enable_elastic_ep:
            raise ValueError(f"no profile can be measured under --enable-elastic-ep: {_ADVICE}")
        logger.info("tqc: measuring a profile of %s. It is kept.", model)
        profile: tq.Profile = measure(runner, layers, ranks, *ranks.from_first((model, tokens)))
        return profile

    shapes = dict.fromkeys(range(config.model_config.get_total_num_hidden_layers()))
    profile = tq.find_profile(path, model, measured, shapes)
    profile = profile if bits is None else profile.with_bits(bits)
    ranks.from_first(profile)
    return profile


def _read_options(additional_config: object) -> tuple[str, float | None]:
    options = additional_config.get(CACHE_DTYPE, {}) if isinstance(additional_config, dict) else {}
    if not isinstance(options, dict) or options.keys() - _OPTIONS:
        raise ValueError(
            f'in --additional-config, "{CACHE_DTYPE}" must be an object with the keys '
            f'"profile" or "bits", not {options!r}'
        )
    path = options.get("profile", AUTO)
    if not isinstance(path, str):
        raise TypeError(f'in --additional-config, "profile" must be a path, not {path!r}')
    return os.path.expanduser(path), options.get("bits")


def _measuring_tokens(model: Any, path: str) -> list[int] | None:
    """A profile that is named can do without them."""
    if model.skip_tokenizer_init and path != AUTO:
        return None
    model = copy.copy(model)
    model.skip_tokenizer_init = False
    context = getattr(model.hf_text_config, "max_position_embeddings", None) or None
    try:
        return tq.measuring_tokens(cached_tokenizer_from_config(model).encode, context)
    except (OSError, ValueError) as error:
        if path != AUTO:
            return None
        raise ValueError(f"no profile of {model.model} was measured ({error}): {_ADVICE}") from None
