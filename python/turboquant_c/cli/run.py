"""`turboquant-c run`: a Python program, with `hf.enable` on each transformers model that it loads.

Servers load their models in other processes, so all of it travels in the environment: the options,
and the folder of a module that Python imports as it starts.
"""

import argparse
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

import turboquant_c as tq

from .._extras import needs_extra
from .options import at_least, positive_number

_OPTIONS = "TURBOQUANT_RUN_OPTIONS"
_STARTUP = Path(__file__).absolute().with_name("startup")


def add_parser(subparsers: Any) -> None:
    summary = "run a Python program with a compressed cache on each transformers model it loads"
    parser = subparsers.add_parser(
        "run", help=summary, description=summary, usage="%(prog)s [options] -- PROGRAM ..."
    )
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--bits", type=positive_number, metavar="B", help="the most bits a value")
    size.add_argument("--profile", metavar="FILE", help="default: each model's own")
    parser.add_argument(
        "--min-tokens", type=at_least(0), metavar="N", help="where compression starts"
    )
    parser.add_argument(
        "--no-scoring",
        dest="scoring",
        action="store_false",
        help="cover only generate, and not plain calls: for a program that trains",
    )
    parser.add_argument("command", nargs="+", metavar="PROGRAM", help="and its own arguments")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> NoReturn:
    program = shutil.which(arguments.command[0])
    if program is None:
        raise FileNotFoundError(errno.ENOENT, "no such program", arguments.command[0])
    with needs_extra("hf"):
        import wrapt  # noqa: F401
    if arguments.profile is not None:
        tq.Profile.load(arguments.profile)  # so that a mistake does not wait for a model
        arguments.profile = os.path.abspath(arguments.profile)
    given = {name: vars(arguments)[name] for name in ("bits", "profile", "min_tokens", "scoring")}
    environment = os.environ | {
        _OPTIONS: json.dumps({name: value for name, value in given.items() if value is not None}),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.getenv("PYTHONPATH")])),
    }
    if sys.platform == "win32":  # whose exec would return to the shell at once
        sys.exit(subprocess.call([program, *arguments.command[1:]], env=environment))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited
    os.execve(program, arguments.command, environment)


def enable_loaded(model: Any) -> None:
    """In the program's process, on each result of `from_pretrained`."""
    from .. import hf

    if not model.can_generate():
        return
    try:
        hf.enable(model, **json.loads(os.environ.get(_OPTIONS, "{}")))
        outcome = "has a compressed cache"
    except hf.UnsupportedError as error:  # it may be a side model, such as one for speech
        outcome = f"keeps its stock cache: {error}"
    print(f"turboquant-c: {model.name_or_path} {outcome}", file=sys.stderr)
