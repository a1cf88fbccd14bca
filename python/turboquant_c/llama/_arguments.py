"""The command line of one of llama.cpp's programs. Only the flags that place its cache matter."""

import os
import re
import shutil
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from ._plugin import DEVICE, say


class Option(NamedTuple):
    flags: tuple[str, ...]
    variable: str = ""  # llama.cpp reads LLAMA_ARG_ and this, if no flag is given


DEVICES = Option(("-dev", "--device"), "DEVICE")
GPU_LAYERS = Option(("-ngl", "--gpu-layers", "--n-gpu-layers"), "N_GPU_LAYERS")
DRAFT_LAYERS = Option(
    ("-ngld", "--gpu-layers-draft", "--n-gpu-layers-draft", "--spec-draft-ngl"),
    "N_GPU_LAYERS_DRAFT",
)
REMOTE = Option(("-rpc", "--rpc"), "RPC")
FLASH = Option(("-fa", "--flash-attn"), "FLASH_ATTN")
NO_OFFLOAD = Option(("-nkvo", "--no-kv-offload"), "KV_OFFLOAD")
THREADS = Option(("-t", "--threads"), "THREADS")
CACHE_TYPES = [
    option
    for side in "kv"
    for option in (
        Option((f"-ct{side}", f"--cache-type-{side}"), f"CACHE_TYPE_{side.upper()}"),
        Option(
            (f"-ct{side}d", f"--cache-type-{side}-draft", f"--spec-draft-type-{side}"),
            f"SPEC_DRAFT_CACHE_TYPE_{side.upper()}",
        ),
    )
]
_TEXT_FLAGS = "-p", "--prompt", "-sys", "--system-prompt", "-r", "--reverse-prompt"


def _is_llama_program(word: str) -> bool:
    return bool(re.fullmatch(r"llama(-[a-z-]+)?", Path(word).name) and shutil.which(word))


class Command:
    """`start` is the program, with what runs it (`taskset 3`) and its subcommand (`serve`)."""

    def __init__(self, words: Sequence[str]) -> None:
        place = next((i for i, word in enumerate(words) if _is_llama_program(word)), 0)
        self.program = Path(words[place]).name
        subcommand = takewhile(lambda word: not word.startswith("-"), words[place + 1 : place + 2])
        self.start = [*words[: place + 1], *(subcommand if self.program == "llama" else ())]
        self.arguments = list(words[len(self.start) :])
        self.environment = dict(os.environ)

    def _places(self, option: Option) -> list[int]:
        return [
            place
            for place, word in enumerate(self.arguments)
            if word.replace("_", "-") in option.flags
            and (place == 0 or self.arguments[place - 1] not in _TEXT_FLAGS)
        ]

    def value(self, option: Option) -> str | None:
        """The word after its last flag, or else its variable."""
        if places := self._places(option):
            return [*self.arguments, ""][places[-1] + 1]
        return self.environment.get(f"LLAMA_ARG_{option.variable}")

    def remove(self, option: Option, has_value: bool = True) -> None:
        for place in reversed(self._places(option)):
            del self.arguments[place : place + 1 + has_value]
        self.environment.pop(f"LLAMA_ARG_{option.variable}", None)

    def set(self, option: Option, value: object) -> None:
        self.remove(option)
        self.arguments[:0] = option.flags[0], str(value)


def wants_the_cpu(command: Command) -> bool:
    return command.value(DEVICES) in ("none", DEVICE) or command.value(GPU_LAYERS) == "0"


def use_the_plugin(command: Command) -> None:
    replaced = [
        f"{option.flags[0]} {value}"
        for option in CACHE_TYPES
        if (value := command.value(option)) not in (None, "f16")
    ]
    if replaced:
        say(f"the plug-in takes the place of {' '.join(replaced)}: --bits sets the cache's size")
    for option in *CACHE_TYPES, DRAFT_LAYERS:
        command.remove(option)
    is_bench = "llama-bench" in command.program or command.start[-1] == "bench"
    command.remove(NO_OFFLOAD, has_value=is_bench)
    command.set(DEVICES, DEVICE)
    command.set(GPU_LAYERS, 999)
    command.set(FLASH, 1)
    defaults = {
        "LLAMA_ARG_FIT": "off",  # it would count the cache as f16, in memory of the device's own
        "LLAMA_ARG_MMPROJ_OFFLOAD": "0",  # an image encoder would not be told how many threads
        "LLAMA_ARG_CACHE_IDLE_SLOTS": "0",  # the server would keep an f16 copy of every idle slot
        "TURBOQUANT_LLAMA_THREADS": command.value(THREADS) or "0",
    }
    command.environment = defaults | command.environment
