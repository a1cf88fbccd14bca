"""Times generation, with each run in a process of its own."""

import multiprocessing
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import TypeVar

from . import memory, peak_memory
from .engines import Source, Stopwatch
from .pages import SealedPages, sealed_heads
from .settings import Setting, with_profiles

_WARMUP_PROMPT = 64
_WARMUP_TOKENS = 4

Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Job:
    source: Source
    setting: Setting | None  # None for the stock cache
    prompt: list[int]
    new_tokens: int
    prefill_chunk: int | None
    warmups: int


@dataclass(frozen=True)
class Timing:
    dtype: str
    threads: int
    prompt_tokens: int
    output_ids: list[int]
    tokens_per_second: float | None  # after the first token
    time_to_first_token: float
    total_time: float
    peak_resident_bytes: int | None
    peak_device_bytes: int | None  # the engine's peak, and what our cache holds outside it
    kv_bytes: int
    ratio_to_float16: float
    compressed: bool  # whether any page was sealed
    bits_per_value: float | None  # in those pages


def in_new_process(function: Callable[..., Outcome], *arguments: object) -> Outcome:
    """So that no run inherits another's peak memory or heap."""
    context, quiet_interrupt = multiprocessing.get_context("spawn"), (signal.SIGINT, signal.SIG_DFL)
    with ProcessPoolExecutor(1, context, signal.signal, quiet_interrupt) as process:
        try:
            return process.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise MemoryError("a run was killed, most likely for lack of memory") from None


def find_profiles(source: Source, settings: Sequence[Setting]) -> list[Setting]:
    return with_profiles(settings, source.runner().find_profile)


def run(job: Job) -> Timing:
    runner = job.source.runner()
    for _ in range(job.warmups):
        cache, prompt = runner.new_cache(job.setting), job.prompt[:_WARMUP_PROMPT]
        runner.generate(cache, prompt, _WARMUP_TOKENS, job.prefill_chunk, Stopwatch())
    peak_memory.reset()
    watch = Stopwatch()
    cache = runner.new_cache(job.setting)
    output_ids = runner.generate(cache, job.prompt, job.new_tokens, job.prefill_chunk, watch)

    peak_resident_bytes, kv_bytes = peak_memory.peak_bytes(), runner.kv_bytes(cache)
    times, held = watch.laps, len(job.prompt) + len(output_ids) - 1
    pages = SealedPages(sealed_heads(runner.kv_caches(cache)))
    return Timing(
        dtype=runner.dtype,
        threads=runner.threads,
        prompt_tokens=len(job.prompt),
        output_ids=output_ids,
        tokens_per_second=(len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None,
        time_to_first_token=times[0],
        total_time=times[-1],
        peak_resident_bytes=peak_resident_bytes,
        peak_device_bytes=runner.peak_device_bytes(cache),
        kv_bytes=kv_bytes,
        ratio_to_float16=memory.plain_bytes(runner.layers(), "float16", held) / kv_bytes,
        compressed=pages.bits_per_value is not None,
        bits_per_value=pages.bits_per_value,
    )
