"""Finished passes, kept on disk so that a run can be stopped, continued and added to."""

import functools
import hashlib
import json
import warnings
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import safetensors.numpy
from safetensors import SafetensorError

import turboquant_c as tq

from .._native.installation import library_path

_MOST_BYTES = 8 << 30

Arrays = dict[str, npt.NDArray[Any]]


class KeptPasses:
    """A key is anything that JSON can spell. With no folder, nothing is kept.

    The files that were used longest ago make way for new ones.
    """

    def __init__(self, folder: Path | None = None, most_bytes: int = _MOST_BYTES) -> None:
        self._folder, self._most_bytes = folder, most_bytes

    def load(self, key: object) -> Arrays | None:
        if self._folder is None:
            return None
        path = self._folder / _name(key)
        try:
            arrays: Arrays = safetensors.numpy.load_file(path)
        except (OSError, SafetensorError):
            return None
        with suppress(OSError):
            path.touch()
        checksum = arrays.pop("checksum", None)
        return arrays if checksum is not None and checksum == _checksum(arrays) else None

    def save(self, key: object, arrays: Arrays) -> None:
        """A pass that cannot be kept costs a warning, and not the run."""
        if self._folder is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._make_room(self._folder, sum(array.nbytes for array in arrays.values()))
            checked = arrays | {"checksum": _checksum(arrays)}
            safetensors.numpy.save_file(checked, self._folder / _name(key))
        except (OSError, SafetensorError) as error:
            warnings.warn(f"a pass could not be kept in {self._folder}: {error}", stacklevel=2)

    def _make_room(self, folder: Path, size: int) -> None:
        files = {path: path.stat() for path in folder.glob("*.tqpass")}
        for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
            if (size := size + files[path].st_size) > self._most_bytes:
                path.unlink(missing_ok=True)


@functools.cache
def code_digest() -> str:
    """Of the library and this package, since any change to them may change a setting's result."""
    digest = hashlib.sha256()
    for path in (library_path(), *sorted(Path(tq.__file__).parent.rglob("*.py"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _name(key: object) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32] + ".tqpass"


def _checksum(arrays: Arrays) -> npt.NDArray[np.uint32]:
    """It finds a file that was damaged, or whose writing was cut short."""
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, checksum)
    return np.array(checksum, np.uint32)
