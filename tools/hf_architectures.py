"""Runs each causal architecture of transformers once, tiny and with random weights.

Each must give the stock logits on lossless pages and take a profile, or raise UnsupportedError.
Run it after an upgrade of transformers. It takes minutes, and downloads nothing.
"""

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from turboquant_c import hf
from turboquant_c.hf._support import layer_specs

VOCABULARY = 104
MOST_PARAMETERS = 30_000_000
TOLERANCE = 2e-3  # of the largest logit: float32 noise, through dozens of random layers
EARLY: dict[str, Any] = {"min_tokens": 0, "hot_window": 4}
LOSSLESS: dict[str, Any] = EARLY | {"keys": "float32", "values": "float32"}
# Each family has its own names for a size. A config gets those that it has.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim dim "
    "hidden_dim input_embedding_size output_embedding_size lru_width",
    32: "intermediate_size ffn_dim n_inner dff d_inner decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp "
    "shared_intermediate_size moe_shared_expert_intermediate_size dense_intermediate_size "
    "expert_ffn_hidden_size prefix_dense_intermediate_size mamba_head_dim mamba_d_head",
    16: "head_dim d_head kv_channels rotary_dim v_head_dim global_head_dim linear_key_head_dim "
    "linear_value_head_dim mamba_d_state ssm_state_size hidden_size_per_layer_input "
    "mamba_chunk_size chunk_size qk_rope_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank",
    24: "sliding_window window_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_key_value_heads linear_num_key_heads linear_num_value_heads "
    "mamba_n_heads mamba_num_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts num_kv_shared_layers",
    1: "n_group topk_group n_groups mamba_n_groups depth",
}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"
CONTEXTS = "max_position_embeddings n_positions max_seq_len"
COMMON = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "is_decoder": True}
# What some families need besides.
PARTICULAR: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32},
    },
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
}


def tiny_settings(config: PreTrainedConfig, depth: int | None) -> dict[str, Any]:
    """A `depth` of None keeps the config's own, which its other settings may rely on."""
    wanted: dict[str, Any] = {name: size for size in SIZES for name in SIZES[size].split()}
    wanted |= dict.fromkeys(DEPTHS.split(), depth) if depth else {}
    wanted |= dict.fromkeys(CONTEXTS.split(), 300)
    given = vars(config)
    settings = {
        name: x for name, x in wanted.items() if type(given.get(name)) is int and given[name]
    }
    settings |= {name: x for name, x in COMMON.items() if name in given}
    settings |= {name: 0.1 for name in ("initializer_range", "init_std") if name in given}
    for name, part in given.items():
        if isinstance(part, PreTrainedConfig):
            settings[name] = {"model_type": part.model_type} | tiny_settings(part, depth)
    return settings


def tiny_models(name: str, changes: dict[str, bool]) -> Iterator[PreTrainedModel]:
    """Those of a few sizes that stock transformers can build."""
    kind = CONFIG_MAPPING[name]
    for depth in (4, None):
        try:
            config = kind(**tiny_settings(kind(), depth) | PARTICULAR.get(name, {}) | changes)
            with torch.device("meta"):
                if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            yield AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        except Exception:
            continue


def tokenizer(text: str, **_: Any) -> dict[str, list[int]]:
    return {"input_ids": [3 + byte % (VOCABULARY - 3) for byte in text.encode()]}


def logits(model: PreTrainedModel, ids: torch.Tensor, **options: Any) -> torch.Tensor:
    """Of `generate`, which is made to choose the same tokens whatever the noise."""
    output = model.generate(
        input_ids=ids,
        attention_mask=(ids > 0).long(),
        max_new_tokens=3,
        do_sample=False,
        forced_eos_token_id=None,
        suppress_tokens=[token for token in range(VOCABULARY) if token != 7],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(output.logits)


def compare(model: PreTrainedModel, prompts: list[torch.Tensor], stock: list[torch.Tensor]) -> None:
    cache = hf.TurboQuantCache(model, **LOSSLESS)
    for ids, expected in zip(prompts, stock, strict=True):
        error = (logits(model, ids, cache=cache) - expected).abs().max() / expected.abs().max()
        if not error <= TOLERANCE:
            raise AssertionError(f"the logits of a batch of {len(ids)} are off by {error:.2g}")
        if len(ids) == 1:
            model(torch.tensor([[7]]), cache=cache)


def verdict(name: str, changes: dict[str, bool]) -> tuple[str, str]:
    ids = torch.randint(3, VOCABULARY, (2, 136), generator=torch.Generator().manual_seed(0))
    padded = ids[:, :30].clone()
    padded[1, :9] = 0
    prompts, found = [ids[:1, :20], ids[:1], padded], ("untried", "it cannot be built so small")
    for model in tiny_models(name, changes):
        try:
            hf.TurboQuantCache(model)
            try:
                stock = [logits(model, prompt) for prompt in prompts]
            except Exception as error:
                found = "untried", f"stock generate fails: {error!r}"
                continue
            compare(model, prompts, stock)
            if not changes:
                profile = hf.measure_profile(model, tokenizer)
                logits(model, ids, cache=hf.TurboQuantCache(model, profile=profile, **EARLY))
        except hf.UnsupportedError as error:
            found = "refused", error.args[0]
            if "no attention layers" in found[1]:  # at this depth
                continue
        except Exception as error:
            return "FAILED", repr(error)
        else:
            return "same", ""
        break
    return found if found[0] == "refused" else refusal_of_config(name) or found


def refusal_of_config(name: str) -> tuple[str, str] | None:
    try:
        layer_specs(CONFIG_MAPPING[name]())
    except hf.UnsupportedError as error:
        return "refused", error.args[0]
    except Exception:  # it has no defaults
        pass
    return None


def flipped_flags(name: str) -> list[dict[str, bool]]:
    common = {"is_decoder", "tie_word_embeddings", *vars(PreTrainedConfig())}
    flags = vars(CONFIG_MAPPING[name]()).items()
    return [{flag: not on} for flag, on in flags if isinstance(on, bool) and flag not in common]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL_TYPE", help="default: all")
    parser.add_argument("--flags", action="store_true", help="also flip each flag of a config")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_grad_enabled(False)

    counts: Counter[str] = Counter()

    def report(name: str, changes: dict[str, bool]) -> str:
        outcome, detail = verdict(name, changes)
        counts[outcome] += 1
        print(f"{outcome:8}{name} {changes or ''} {detail[:200]}", flush=True)
        return outcome

    for name in arguments.names or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if report(name, {}) == "same" and arguments.flags:
            for changes in flipped_flags(name):
                report(name, changes)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return int(counts["FAILED"] > 0)


if __name__ == "__main__":
    sys.exit(main())
