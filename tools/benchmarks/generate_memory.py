"""How far a process's peak memory grows in transformers' `generate`, and in a save and a load.

    python -m tools.benchmarks.generate_memory --model HuggingFaceTB/SmolLM2-135M-Instruct

Each figure comes from a process of its own, which has loaded the model and warmed up. Linux only.
That of `enable` includes measuring the model's profile.
"""

import argparse
import ctypes
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from turboquant_c import hf
from turboquant_c.measure import peak_memory
from turboquant_c.measure.loading import ModelSource
from turboquant_c.measure.text import default_text

WAYS = ("stock", "cache", "enable", "load")  # `enable` also saves the file that `load` reads
MIB = 1 << 20


def measured(label: str, work: Callable[[], Any]) -> Any:
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would hide the growth
    peak_memory.reset()
    before, start = peak_memory.peak_bytes() or 0, time.perf_counter()
    result = work()
    growth = (peak_memory.peak_bytes() or 0) - before
    print(f"{label:8}{growth / MIB:8.1f} MiB{time.perf_counter() - start:8.1f} s", flush=True)
    return result


def run(way: str, source: ModelSource, tokens: int, path: Path) -> None:
    model = source.model()
    ids = torch.tensor([source.tokenizer().encode(default_text(), tokens)])
    if way == "enable":
        hf.enable(model)

    def generate(ids: torch.Tensor) -> Any:
        cache = hf.TurboQuantCache(model) if way == "cache" else None
        options = {"max_new_tokens": 8, "do_sample": False, "return_dict_in_generate": True}
        return model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, **options)

    generate(ids[:, :16])
    if way == "load":
        measured("load", lambda: hf.TurboQuantCache.load(path, model))
        return
    cache = measured(way, lambda: generate(ids)).cache
    if way == "enable":
        print(f"It holds{cache.nbytes / MIB:8.1f} MiB")
        measured("save", lambda: cache.save(path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", required=True)
    parser.add_argument("--dtype")
    parser.add_argument("--tokens", type=int, default=8184, help="of the prompt")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    arguments = parser.parse_args()
    source = ModelSource(arguments.model, arguments.dtype)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TURBOQUANT_CACHE"] = folder
        for way in arguments.ways:
            job = way, source, arguments.tokens, Path(folder, "prompt.tqc")
            process = multiprocessing.get_context("spawn").Process(target=run, args=job)
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"{way} failed")


if __name__ == "__main__":
    main()
