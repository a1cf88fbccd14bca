"""Runs a model over samples, once with its stock cache and once for each setting."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from . import memory
from .engines import Runner
from .kept import KeptPasses
from .pages import SealedPages
from .passes import Outcome, Passes
from .progress import progress
from .samples import CHUNK, TASKS, Sample
from .scores import Score, verdict
from .settings import CONTROL, Setting


@dataclass(frozen=True)
class Result:
    setting: str
    options: dict[str, object] | None
    simulated: bool
    text: Score | None  # each task's is None if it was not run
    recall: Score | None
    facts: Score | None
    pairs: Score | None
    chains: Score | None
    bytes_per_token: float  # all that the cache holds at the full context
    ratio_to_float16: float
    bits_per_value: float | None  # in sealed pages or rounded rows, with means and scales
    key_bits: float | None  # the mean width of a sealed key's codes
    widened_layers: dict[int, float]  # the share of key pages that the guard widened
    pages_over_limit: float  # the share whose predicted error is beyond the limit
    verdict: str

    @property
    def scores(self) -> dict[str, Score]:
        return {task: score for task in TASKS if (score := getattr(self, task))}


def evaluate(
    runner: Runner,
    samples: Sequence[Sample],
    settings: Sequence[Setting],
    chunk: int = CHUNK,
    kept: KeptPasses | None = None,
) -> list[Result]:
    """If `Setting.control` is among the settings, the others are judged by what they add to it.

    A sample's uncompressed pass serves every setting, and only one is held at a time.
    """
    for setting in settings:
        runner.new_cache(setting)  # so that what cannot be served is refused before the long part
    outcomes: dict[str, list[Outcome]] = {setting.name: [] for setting in settings}
    for sample in progress(samples, unit="sample"):
        passes = Passes(runner, sample, chunk, kept or KeptPasses())
        for setting in progress(settings, unit="setting"):
            outcomes[setting.name].append(passes.outcome(setting))
    layers, control = runner.layers(), outcomes.get(CONTROL, [])
    return [_result(setting, outcomes[setting.name], control, layers) for setting in settings]


def _result(
    setting: Setting, outcomes: list[Outcome], control: list[Outcome], layers: memory.Layers
) -> Result:
    scores = {}
    for task in TASKS:
        own, noise = (
            [each.comparisons[task] for each in passes if task in each.comparisons]
            for passes in (outcomes, control)
        )
        if own:
            scores[task] = Score.of(own, noise)
    held = sum(each.nbytes for each in outcomes)
    float16 = sum(memory.plain_bytes(layers, "float16", each.tokens) for each in outcomes)
    pages = SealedPages([head for each in outcomes for head in each.heads])
    bits, key_bits = pages.bits_per_value, pages.key_bits
    if setting.rival:
        bits, key_bits = setting.rival.bits_per_value(layers), setting.rival.keys.bits
    asked = (setting.options or {}).get("keys")
    return Result(
        setting.name,
        setting.as_given,
        simulated=setting.rival is not None,
        **{task: scores.get(task) for task in TASKS},
        bytes_per_token=statistics.fmean(each.nbytes / each.tokens for each in outcomes),
        ratio_to_float16=float16 / held,
        bits_per_value=bits,
        key_bits=key_bits,
        widened_layers=pages.widened_layers(asked) if asked else {},
        pages_over_limit=pages.share_over_limit,
        verdict=CONTROL if setting.name == CONTROL else verdict(scores) if bits else "untested",
    )
