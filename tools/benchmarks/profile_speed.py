"""What a profile costs in time: measuring it, and a decode step on its mix of widths.

python -m tools.benchmarks.profile_speed --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import turboquant_c as tq
from turboquant_c import hf
from turboquant_c.cli.options import at_least
from turboquant_c.measure.loading import ModelSource

STEPS = 32  # of a page's 128, so that none seals


def medians(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The calls alternate, so that a drift in the machine's speed falls on all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def show(times: dict[str, float]) -> None:
    first = next(iter(times.values()))
    for name, seconds in times.items():
        print(f"{name:<16}{1000 * seconds:10.1f} ms{seconds / first:8.2f}x")


def decoder(profile: tq.Profile, group: int, tokens: int, profiled: bool) -> Callable[[], object]:
    """One token through every layer's cache. The others are tq3, with the guard off."""
    rng, steps = np.random.default_rng(0), []
    for layer in filter(None, profile.layers):
        options: dict[str, Any] = {"profile": layer} if profiled else {"max_logit_error": None}
        cache = tq.KVCache(layer.kv_heads, layer.head_dim, threads=1, **options)
        rows = rng.standard_normal((layer.kv_heads, tokens, layer.head_dim), np.float32)
        cache.append(rows, rows)
        new = rows[:, :1].copy()
        steps.append((cache, new.repeat(group, axis=0), new))
    return lambda: [cache.step(q, new, new) for cache, q, new in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--tokens", type=at_least(1), default=8192, help="of a decode step")
    parser.add_argument("--rounds", type=at_least(1), default=3, help="of measuring")
    arguments = parser.parse_args()
    source = ModelSource(arguments.model, threads=1)
    model, tokenizer = source.model(), source.tokenizer()
    ids = torch.tensor([tq.measuring_tokens(tokenizer.encode_all, source.context_limit())])
    profiles = []
    with torch.no_grad():
        passes: dict[str, Callable[[], object]] = {
            "plain pass": lambda: model(ids, logits_to_keep=1),
            "measuring": lambda: profiles.append(hf.measure_profile(model, tokenizer.wrapped)),
        }
        show(medians(passes, arguments.rounds))

    profile = profiles[0]
    group = model.config.num_attention_heads // next(filter(None, profile.layers)).kv_heads
    ways = {"3-bit step": False, "profiled step": True}
    steps = {name: decoder(profile, group, arguments.tokens + 4, x) for name, x in ways.items()}
    show(medians(steps, STEPS))


if __name__ == "__main__":
    main()
