"""`turboquant-c eval`: is this setting safe for my model?"""

from __future__ import annotations

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import turboquant_c as tq

from .._extras import needs_extra
from .._native.library import lib
from .._profiles.kept import cache_folder
from ..measure import samples as sampling
from ..measure.engines import Runner, check_context
from ..measure.kept import KeptPasses
from ..measure.rivals import RIVALS
from ..measure.samples import CHUNK, MIN_CONTEXT, TASKS, Sample
from ..measure.settings import Setting, sizes_around, with_profiles
from ..measure.text import default_text, read_text
from .options import (
    SETTING_HELP,
    add_model_arguments,
    at_least,
    check_drawable,
    check_writable,
    model_source,
    write_json,
)

if TYPE_CHECKING:
    from ..measure.tokenizer import Tokenizer

_SETTINGS = ("tq3", "tq4", "q4_0", "auto")
_CONTEXT = 4096
_SAMPLES = 4
_EARLY_MIN_TOKENS = 512


def add_parser(subparsers: Any) -> None:
    summary = "measure what cache settings do to a model's predictions"
    parser = subparsers.add_parser("eval", help=summary, description=summary)
    add_model_arguments(parser)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--encoding", help="of --text (default: UTF-8, or what its BOM says)")
    parser.add_argument(
        "--context",
        type=at_least(MIN_CONTEXT),
        help=f"tokens in a sample (default: {_CONTEXT}, or the model's limit)",
    )
    parser.add_argument(
        "--samples", type=at_least(1), help=f"default: {_SAMPLES}, or as many as the text holds"
    )
    parser.add_argument(
        "--setting",
        nargs="+",
        action="extend",
        help=f"{SETTING_HELP}; tq3,plain for bare blocks; or a simulated rival, to which ,window "
        f"gives our exact window: {', '.join(RIVALS)} "
        f"(default: {' '.join(_SETTINGS)}; with --plot, also q8_0 and three sizes in bits)",
    )
    parser.add_argument("--task", nargs="+", action="extend", choices=TASKS, help="default: all")
    parser.add_argument(
        "--no-control",
        action="store_true",
        help="leave out the uncompressed row, which shows the noise of the model's own rounding",
    )
    parser.add_argument(
        "--min-tokens",
        type=at_least(0),
        help=f"where compression starts (default: the cache's, or {_EARLY_MIN_TOKENS} if the "
        "context is too short for that)",
    )
    parser.add_argument(
        "--prefill-chunk",
        type=at_least(1),
        default=CHUNK,
        help=f"prompt tokens that are read at a time (default: {CHUNK})",
    )
    parser.add_argument(
        "--no-keep",
        action="store_true",
        help="neither keep finished passes in the cache folder, nor use those that are there",
    )
    parser.add_argument("--output", type=Path, help="also write JSON to this file")
    parser.add_argument(
        "--plot", type=Path, help="draw KL against the bytes held: .png, .svg or .pdf"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    settings = [Setting.parse(text) for text in dict.fromkeys(arguments.setting or _SETTINGS)]
    text = read_text(arguments.text, arguments.encoding) if arguments.text else default_text()
    check_writable(arguments.output)
    check_drawable(arguments.plot)
    source = model_source(arguments)
    with needs_extra("hf"):
        from ..measure.quality import evaluate
        from .eval_report import print_report

    limit = source.context_limit() or _CONTEXT
    context = arguments.context or min(_CONTEXT, limit)
    check_context(source, context)
    if not arguments.setting and limit < lib.TQ_MIN_MEASURING_TOKENS:
        settings = [each for each in settings if each.profile is None]
    tasks = [task for task in TASKS if task in (arguments.task or TASKS)]
    samples = _samples(arguments, source.tokenizer(), text, context, tasks)
    left_out = [task for task in tasks if not any(task in each.tasks for each in samples)]
    if left_out and (arguments.task or left_out == tasks):
        raise ValueError(
            f"a context of {context} tokens has no room for a question on {', '.join(left_out)}"
        )
    min_tokens = _min_tokens(arguments.min_tokens, context)
    runner = source.runner()
    settings = [x.with_defaults(min_tokens=min_tokens) for x in _rows(arguments, runner, settings)]
    control = [] if arguments.no_control else [Setting.control(context)]

    title = f"{source.name} in {runner.dtype}, {len(samples)} x {context} tokens"
    print(f"{title}, min_tokens={min_tokens}\n", flush=True)
    kept = KeptPasses(None if arguments.no_keep else cache_folder() / "eval")
    results = evaluate(runner, samples, control + settings, arguments.prefill_chunk, kept)
    print_report(results, runner.dtype, left_out)
    report = {
        "model": source.name,
        "engine": arguments.engine,
        "dtype": runner.dtype,
        "text": arguments.text and str(arguments.text),
        "context": context,
        "samples": len(samples),
        "control": asdict(results[0]) if control else None,
        "results": [asdict(result) for result in results[len(control) :]],
    }
    write_json(arguments.output, report)
    if arguments.plot:
        from ..measure.plot import draw_quality

        draw_quality(results, title, arguments.plot)


def _rows(arguments: argparse.Namespace, runner: Runner, settings: list[Setting]) -> list[Setting]:
    """The settings with their profiles, and what a plot of the default ones needs besides."""
    if arguments.plot and not arguments.setting:
        has_profile = any(each.profile for each in settings)
        sizes = sizes_around(runner.find_profile("auto")) if has_profile else []
        settings = [*settings, *sizes, Setting.parse("q8_0")]
    return with_profiles(settings, runner.find_profile)


def _samples(
    arguments: argparse.Namespace, tokenizer: Tokenizer, text: str, context: int, tasks: list[str]
) -> list[Sample]:
    length, required = (
        sampling.prose_tokens(tokenizer.start, context, tasks),
        arguments.samples or 1,
    )
    tokens = tokenizer.encode(text, length * (arguments.samples or _SAMPLES))
    if len(tokens) < length * required:
        raise ValueError(
            f"{arguments.text or 'the default text'} is too short: it has {len(tokens)} tokens, "
            f"not {required} x {length}; lower --context or --samples, or give a longer --text"
        )
    samples = sampling.cut_samples(tokens, tokenizer.start, context, tasks, tokenizer.encode_all)
    return [sample for sample in samples if sample.tasks]


def _min_tokens(given: int | None, context: int) -> int:
    """By default, low enough that every scored token is predicted from a compressed cache."""
    if given is not None:
        return given
    default: int = tq.KVCache(kv_heads=1, head_dim=64).options["min_tokens"]
    prefix = context - sampling.scored_tokens(context)
    return default if default <= prefix else min(_EARLY_MIN_TOKENS, prefix)
