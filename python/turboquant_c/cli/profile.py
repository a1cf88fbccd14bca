"""`turboquant-c profile`: measures a model's heads, and writes the widths that they need."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

import turboquant_c as tq

from ..llama._gguf import is_gguf
from ..llama._launcher import find_profile
from ..measure.widths import WIDTHS, costs
from .options import (
    add_model_arguments,
    check_drawable,
    check_writable,
    model_source,
    positive_number,
)
from .table import print_table

_SHOWN_HEADS = 8


def add_parser(subparsers: Any) -> None:
    summary = "measure how many bits each head of a model needs"
    parser = subparsers.add_parser("profile", help=summary, description=summary)
    add_model_arguments(parser)
    size = parser.add_mutually_exclusive_group()
    size.add_argument(
        "--bits", type=positive_number, help="the most bits a value, with means and scales"
    )
    size.add_argument(
        "--tolerance", type=positive_number, help="the error that a head may have (default: 0.001)"
    )
    parser.add_argument("--output", type=Path, help="default: the model's name, with .tqp")
    parser.add_argument("--plot", type=Path, help="draw the widths: .png, .svg or .pdf")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    stem = Path(arguments.model).resolve().name.removesuffix(".gguf")
    output = arguments.output or Path(f"{stem}.tqp")
    check_writable(output)
    check_drawable(arguments.plot)
    name, profile = _find_profile(arguments)
    if arguments.tolerance:
        profile = profile.with_tolerance(arguments.tolerance)
    profile.save(output)
    _print_profile(name, profile)
    print(f"\nWrote {output}")
    if arguments.plot:
        from ..measure.plot import draw_widths

        draw_widths(profile, arguments.plot)


def _find_profile(arguments: argparse.Namespace) -> tuple[str, tq.Profile]:
    if is_gguf(arguments.model):
        profile = find_profile(Path(arguments.model), arguments.threads)
        if not any(profile.layers):
            raise ValueError(f"no layer of {arguments.model} can be compressed")
        return arguments.model, profile.with_bits(arguments.bits) if arguments.bits else profile
    source = model_source(arguments)
    source.context_limit()  # so that a bad config is named before the weights are fetched
    return source.name, source.runner().find_profile(arguments.bits or "auto")


def _print_profile(name: str, profile: tq.Profile) -> None:
    bits, heads = profile.bits_per_value, costs(profile)
    print(
        f"{name}: {bits:.2f} bits a value with means and scales, {16 / bits:.2f}x less than "
        f"float16.\nThe tolerance is {profile.tolerance:.2g}.\n"
    )
    rows = []
    for side in ("keys", "values"):
        counts = Counter(getattr(head.stored, side) for head in heads)
        rows.append((side, *(str(counts[width]) for width in WIDTHS)))
    print_table((f"{len(heads)} KV heads", *WIDTHS), rows, "<" + ">" * len(WIDTHS))
    print()
    rows = [
        (
            f"layer {head.layer}, head {head.head}",
            head.stored.keys,
            head.stored.values,
            f"{head.bits_per_value:.2f}",
            f"{head.stored.spread:.1f}",
            f"{head.stored.reach:.4f}",
        )
        for head in heads[:_SHOWN_HEADS]
    ]
    print_table(("costliest", "keys", "values", "bits", "spread", "reach"), rows, "<<<>>>")
    print("\nspread: how much a key's error moves a logit. reach: attention to distant keys.")
