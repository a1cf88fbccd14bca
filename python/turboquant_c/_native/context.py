"""Back ends, and the contexts and rotations that calls share."""

import os
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from .arguments import integer, string
from .formats import rotation_key
from .installation import library_path
from .library import BackendUnavailableError, DeviceError, created, ffi, lib, owned, struct, text


class Context:
    """A tq_context. It is never destroyed, so it outlives every cache and buffer."""

    def __init__(self, backend: str | None, device: int, threads: int) -> None:
        name = ffi.NULL if backend is None else ffi.new("char[]", backend.encode())
        options = struct("tq_context_options", backend=name, device=device, threads=threads)
        self.handle = created("tq_context", lib.tq_context_create, options)
        self.backend = text(lib.tq_context_backend(self.handle))
        self.device = device
        self.family = self.backend.partition("-")[0]  # whose device arrays it reads
        self.threads: int = lib.tq_context_threads(self.handle)
        self.is_gpu: bool = lib.tq_context_is_gpu(self.handle)

    def __str__(self) -> str:
        return f"{self.backend}:{self.device}" if self.device else self.backend


_shared_context = cache(Context)


def get_context(backend: str | None = None, threads: int | None = None) -> Context:
    """`backend` is a name, followed by a device if not the first: "avx2", "cuda", "cuda:1"."""
    threads = 0 if threads is None else integer(threads, "threads", 1, lib.TQ_MAX_THREADS)
    if backend is None:
        return _shared_context(None, 0, threads)
    parts = re.fullmatch(r"([\w-]+)(?::(\d{1,6}))?", string(backend, "backend"), re.ASCII)
    if not parts:
        raise ValueError(f"backend must be one of {', '.join(known_backends())}, not {backend!r}")
    return _shared_context(parts[1], int(parts[2] or 0), threads)


def require_module(family: str) -> None:
    """Raises, with the command that builds it, if a GPU's module is missing.

    An adapter asks before it loads or measures anything. No GPU is opened, so it may fork later.
    """
    folders = filter(None, (os.environ.get("TURBOQUANT_MODULE_PATH"), str(library_path().parent)))
    if not any(Path(folder, f"libturboquant-{family}.so").is_file() for folder in folders):
        get_context(family)


@lru_cache(maxsize=64)
def _shared_rotation(kind: int, seed: int) -> Any:
    handle = created("tq_rotation", lib.tq_rotation_create, get_context().handle, kind, seed)
    return owned(handle, lib.tq_rotation_destroy)


def get_rotation(rotation: str, seed: int) -> Any:
    """A tq_rotation, which lives as long as the caller holds it."""
    return _shared_rotation(*rotation_key(rotation, seed))


@dataclass(frozen=True)
class BackendInfo:
    name: str
    available: bool
    detail: str  # the device's name, or why the back end does not run here


def known_backends() -> list[str]:
    return [text(name) for name in takewhile(bool, map(lib.tq_backend_name, count()))]


def _probe(name: str) -> BackendInfo:
    try:
        context = get_context(name)
    except (BackendUnavailableError, DeviceError, MemoryError) as error:
        return BackendInfo(name, False, str(error))
    return BackendInfo(name, True, text(lib.tq_context_device_name(context.handle)))


def backend_info() -> list[BackendInfo]:
    """Every back end of this release, and whether it runs here. This opens each GPU."""
    return [_probe(name) for name in known_backends()]


def backends() -> list[str]:
    """The back ends that run here: CPUs from the plainest to the best, then GPUs."""
    return [info.name for info in backend_info() if info.available]
