"""The shared library through cffi, declared by its own header, and its statuses as exceptions."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cffi

from .installation import HEADER, library_path, prefix

# The ABI that this package's calls are written for.
ABI_VERSION = 2


def _with_parts(header: Path, seen: set[Path]) -> str:
    """A header's text, with that of each header that it is the first to include."""
    if header in seen:
        return ""
    seen.add(header)
    return re.sub(
        r'^#include "(.*)"$',
        lambda include: _with_parts(header.parent / include[1], seen),
        header.read_text(encoding="utf-8"),
        flags=re.MULTILINE,
    )


def _declarations(header: str) -> str:
    """The header without what cffi cannot parse: it knows no directive but an integer #define."""
    text = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", text, flags=re.DOTALL)
    text = re.sub(r"^#(?!define \w+ +\d+ *$).*$", "", text, flags=re.MULTILINE)
    return text.replace("TQ_API", "")


def _load() -> tuple[Any, Any]:
    ffi = cffi.FFI()
    ffi.cdef(_declarations(_with_parts(prefix() / HEADER, set())))
    try:
        # cffi unloads what it opens by name, even before the last cache is destroyed at exit.
        loaded = ctypes.CDLL(str(library_path()))
        handle: Any = ffi.cast("void *", loaded._handle)
        lib: Any = ffi.dlopen(handle)
    except OSError as error:
        raise ImportError(str(error)) from None
    if lib.tq_abi_version() != ABI_VERSION:
        raise ImportError(
            f"{library_path()} has ABI {lib.tq_abi_version()}, and turboquant_c needs {ABI_VERSION}"
        )
    return ffi, lib


ffi, lib = _load()


def text(pointer: Any) -> str:
    return str(ffi.string(pointer), "utf-8", "replace")


VERSION = text(lib.tq_version())
FORMAT_VERSION: int = lib.tq_format_version()
PAGE_TOKENS: int = lib.TQ_PAGE_TOKENS


class BackendUnavailableError(RuntimeError):
    """The back end does not run on this machine."""


class DeviceError(RuntimeError):
    """The GPU runtime reported a failure."""


class CacheFileError(ValueError):
    """A saved cache or profile is cut, changed, foreign or too new."""


class CacheStateError(ValueError):
    """The cache cannot do this in its present state."""


_EXCEPTIONS: dict[int, type[BaseException]] = {
    lib.TQ_ERROR_ARGUMENT: ValueError,
    lib.TQ_ERROR_VALUE: ValueError,
    lib.TQ_ERROR_MEMORY: MemoryError,
    lib.TQ_ERROR_UNAVAILABLE: BackendUnavailableError,
    lib.TQ_ERROR_UNSUPPORTED: ValueError,
    lib.TQ_ERROR_DEVICE: DeviceError,
    lib.TQ_ERROR_IO: OSError,
    lib.TQ_ERROR_FILE: CacheFileError,
    lib.TQ_ERROR_STATE: CacheStateError,
    lib.TQ_ERROR_INTERRUPTED: InterruptedError,
}
_ERROR = ffi.typeof("tq_error *")


def exception_for(error: Any) -> BaseException:
    if error.system_error:
        return OSError(error.system_error, text(error.message))
    return _EXCEPTIONS.get(error.status, RuntimeError)(text(error.message))


def checked(function: Callable[..., int], *arguments: object) -> None:
    """Calls a function whose last parameter is a tq_error, without the GIL."""
    error = ffi.new(_ERROR)
    if function(*arguments, error):
        raise exception_for(error)


def created(kind: str, function: Callable[..., int], *arguments: object) -> Any:
    """The `kind *` that a function gives through its last parameter before the tq_error."""
    result = ffi.new(f"{kind} **")
    checked(function, *arguments, result)
    return result[0]


_hide_from_collector = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_GC_UnTrack", ctypes.pythonapi)
)


def owned(pointer: Any, release: Callable[[Any], object]) -> Any:
    """The pointer, to be released when the last reference to it goes, and no sooner.

    The cycle collector finalizes a cycle's objects in any order, so it would release a handle
    that another finalizer is yet to use, or to bring back to life. It never sees this one, so
    `release` must not refer to the pointer's owner.
    """
    handle = ffi.gc(pointer, release)
    _hide_from_collector(handle)
    return handle


def disown(handle: Any) -> None:
    """The handle will never be released."""
    ffi.gc(handle, None)


def struct(kind: str, **fields: object) -> Any:
    """A new struct of a kind that starts with its size. It does not keep what it points to."""
    return ffi.new(f"{kind} *", {"size": ffi.sizeof(kind), **fields})
