"""`turboquant-c mlx`: mlx-lm's own commands, on a compressed cache."""

import argparse
from pathlib import Path
from typing import Any

import turboquant_c as tq

from .options import at_least

_COMMANDS = ("generate", "chat", "serve", "cache-prompt")


def add_parser(subparsers: Any) -> None:
    summary = "run mlx-lm's generate, chat, server or cache_prompt on a compressed cache"
    parser = subparsers.add_parser("mlx", help=summary, description=summary)
    parser.add_argument("command", choices=_COMMANDS)
    flags = parser.add_argument(
        "flags", nargs=argparse.REMAINDER, help="mlx-lm's, and the cache's: see COMMAND --help"
    )
    flags.required = False
    parser.set_defaults(run=run)


def _cache_parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, argparse.SUPPRESS, add_help=False, allow_abbrev=False)
    group = parser.add_argument_group("the compressed cache")
    widths = group.add_mutually_exclusive_group()
    widths.add_argument("--bits", type=float, help="the most bits a value (default: as needed)")
    widths.add_argument("--profile", type=Path, help="a profile's file (default: the model's own)")
    group.add_argument("--backend", help="for attention: metal, or by default the best CPU's")
    group.add_argument("--threads", type=at_least(1), help="for attention (default: all)")
    group.add_argument(
        "--lend",
        action=argparse.BooleanOptionalAction,
        help="give prompts to MLX's own attention (default: on a GPU)",
    )
    return parser


def run(arguments: argparse.Namespace) -> None:
    program = f"turboquant-c mlx {arguments.command}"
    parser = _cache_parser(program)
    own, flags = parser.parse_known_args(arguments.flags)
    if {"-h", "--help"} & {*flags}:
        print(parser.format_help())
    # So that a mistake does not wait for a model to download and load.
    tq.KVCache(1, 64, backend=own.backend, threads=own.threads)
    own.profile = own.profile and tq.Profile.load(own.profile)
    options = {name: value for name, value in vars(own).items() if value is not None}

    from ..mlx import _commands

    _commands.run(arguments.command, program, flags, options)
