"""The `turboquant-c` command.

Each command is a module whose `add_parser(subparsers)` adds its parser, and sets `run` to a
function of the parsed arguments that returns an exit status or None. A command imports torch and
other extras only when it runs. Whatever it raises reaches the user as one line.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import BackendUnavailableError, DeviceError, __version__
from . import bench, demo, eval, info, llama, mlx, plan, profile, run

COMMANDS = (demo, profile, eval, bench, plan, run, mlx, llama, info)
PROGRAM = "turboquant-c"
USER_ERRORS = (ValueError, OSError, MemoryError, ImportError, BackendUnavailableError, DeviceError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=PROGRAM, description="KV caches at 3 or 4 bits a value.")
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    parser.set_defaults(run=lambda _: parser.print_help())
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in COMMANDS:
        command.add_parser(subparsers)
    return parser


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return " ".join(str(error).split()) or type(error).__name__


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        status = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left. Python would fail once more when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except USER_ERRORS as error:
        print(f"{PROGRAM}: error: {_explain(error)}", file=sys.stderr)
        return 1
    except Exception as error:  # from a model's code, torch, or a mistake of ours
        if sys.flags.dev_mode:
            raise
        advice = "set PYTHONDEVMODE=1 for a traceback"
        cause = f"{type(error).__name__}: {_explain(error)}"
        print(f"{PROGRAM}: error: {cause} ({advice})", file=sys.stderr)
        return 1
    return int(status or 0)
