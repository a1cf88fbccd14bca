"""One pass: a model reads a sample through one cache. Each is kept as soon as it is finished."""

import copy
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import numpy.typing as npt

import turboquant_c as tq

from .engines import Cache, LogProbabilities, Runner
from .kept import KeptPasses, code_digest
from .pages import SealedHead, sealed_heads
from .progress import progress
from .rivals import DECODE_TOKENS
from .samples import Sample
from .scores import Comparison
from .settings import Setting

Predictions = dict[str, LogProbabilities]  # for the scored tokens of each task


@dataclass(frozen=True)
class Outcome:
    comparisons: dict[str, Comparison]  # by task
    tokens: int  # that the cache ended with
    nbytes: int
    heads: list[SealedHead]

    def to_array(self) -> npt.NDArray[np.uint8]:
        return np.frombuffer(json.dumps(asdict(self)).encode(), np.uint8)

    @classmethod
    def from_array(cls, array: npt.NDArray[np.uint8]) -> "Outcome":
        fields = json.loads(array.tobytes())
        comparisons = {task: Comparison(**x) for task, x in fields.pop("comparisons").items()}
        heads = [SealedHead(**head) for head in fields.pop("heads")]
        return cls(comparisons, heads=heads, **fields)


class Passes:
    """Those over one sample. The uncompressed one is run or loaded only if another needs it."""

    def __init__(self, runner: Runner, sample: Sample, chunk: int, kept: KeptPasses) -> None:
        self._runner, self._sample, self._chunk, self._kept = runner, sample, chunk, kept
        self._key = runner.identity(), chunk, asdict(sample)
        self._uncompressed: Predictions | None = None

    def outcome(self, setting: Setting) -> Outcome:
        options = {name: _spelled(value) for name, value in (setting.options or {}).items()}
        key = self._key, code_digest(), setting.name, options
        if arrays := self._kept.load(key):
            return Outcome.from_array(arrays["outcome"])
        outcome = self._run(setting)
        self._kept.save(key, {"outcome": outcome.to_array()})
        return outcome

    def _baseline(self) -> Predictions:
        self._uncompressed = self._uncompressed or self._kept.load(self._key)
        if self._uncompressed is None:
            runner = self._runner
            found = dict(predict(runner, runner.new_cache(None), self._sample, self._chunk))
            if any(np.isnan(rows).any() for rows in found.values()):
                raise ValueError(
                    f"the uncompressed model gives NaN in {runner.dtype}: try another --dtype"
                )
            self._kept.save(self._key, found)
            self._uncompressed = found
        return self._uncompressed

    def _run(self, setting: Setting) -> Outcome:
        runner, sample, baseline = self._runner, self._sample, self._baseline()
        cache, step = runner.new_cache(setting), DECODE_TOKENS if setting.rival else None
        comparisons = {
            task: Comparison.of(baseline[task], rows, sample.tasks[task])
            for task, rows in predict(runner, cache, sample, self._chunk, step)
        }
        last = list(sample.tasks.values())[-1][-1]
        tokens = len(sample.prompt) + len(last.tokens) - 1
        heads = sealed_heads(runner.kv_caches(cache))
        return Outcome(comparisons, tokens, runner.kv_bytes(cache), heads)


def predict(
    runner: Runner, cache: Cache, sample: Sample, chunk: int, step: int | None = None
) -> Iterator[tuple[str, LogProbabilities]]:
    """Reads the prompt once, and each continuation on a copy, at most `step` tokens at a time.

    `cache` ends up with all but the last token of the prompt and the last continuation.
    """
    left = sum(map(len, sample.tasks.values()))
    with runner.reaching(sample.context):  # or the stock cache would mix LongRoPE's frequencies
        for part in progress(_parts(len(sample.prompt) - 1, chunk), unit="chunk"):
            runner.predict(cache, sample.prompt[part.start : part.stop], [])
        for task, continuations in sample.tasks.items():
            rows = []
            for each in continuations:
                left -= 1
                branch = copy.deepcopy(cache) if left else cache
                tokens = sample.prompt[-1:] + each.tokens[:-1]
                for part in _parts(len(tokens), step or len(tokens)):
                    places = [place - part.start for place in each.scored if place in part]
                    rows += runner.predict(branch, tokens[part.start : part.stop], places)
                del branch  # before the next is made
            yield task, np.stack(rows)


def _parts(count: int, most: int) -> Sequence[range]:
    """Of nearly equal lengths, so that none is a stub."""
    parts = math.ceil(count / most)
    return [range(count * index // parts, count * (index + 1) // parts) for index in range(parts)]


def _spelled(option: object) -> object:
    if isinstance(option, tq.Profile):
        return hashlib.sha256(option.to_bytes()).hexdigest()
    return option
