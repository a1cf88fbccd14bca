"""`turboquant-c demo`: what the cache saves and costs, with no model to download."""

import argparse
from pathlib import Path
from typing import Any

from . import demo_formats, demo_profile
from .demo_inputs import STORED_AS, load_inputs, load_sample
from .demo_roles import ROLES


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "demo",
        help="show the memory, the speed and the error of a compressed cache",
        description="Sets a real model's cache beside float16 and llama.cpp's q4_0. With --formats "
        "or your own arrays, prints the bytes, the attention error and the time of each format. "
        "Arrays are [[batch,] heads,] tokens, dim, taken after RoPE, and the queries stand at the "
        "last positions.",
    )
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        metavar="FILE",
        help=".npy, .npz or .safetensors, with arrays or files named like q, k and v",
    )
    parser.add_argument("--formats", action="store_true", help="compare all formats on the sample")
    for role, plural in ROLES.items():
        parser.add_argument(f"--{role}", metavar="FILE[:NAME]", help=f"the {plural}")
    parser.add_argument("--token-major", action="store_true", help="tokens come before heads")
    parser.add_argument(
        "--stored-as", choices=STORED_AS, help="what arrays of 8- or 16-bit integers stand for"
    )
    parser.add_argument("--backend", help="default: the best for this CPU")
    parser.add_argument("--threads", type=int, default=1, help="default: 1")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    where = {"backend": arguments.backend, "threads": arguments.threads}
    choices = {role: getattr(arguments, role) for role in ROLES}
    if arguments.files or any(choices.values()):
        inputs = load_inputs(arguments.files, choices, arguments.token_major, arguments.stored_as)
        demo_formats.show(inputs, where, arguments.json)
    elif arguments.formats:
        demo_formats.show(load_sample(), where, arguments.json)
    else:
        demo_profile.show(where, arguments.json)
