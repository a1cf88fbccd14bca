"""The plug-in in llama-cpp-python."""

import ctypes
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._profiles.finding import AUTO, ProfileChoice
from .._profiles.profile import Profile
from . import _plugin

_GPU_KINDS = 1, 2  # ggml's numbers for a GPU, and for one that shares the CPU's memory
_lock = threading.Lock()  # the environment and ggml's list of devices are the whole process's


def host_library(bindings: Any) -> ctypes.CDLL:
    """The plug-in looks for the host's functions among the global symbols."""
    path = bindings.llama_cpp._lib._name
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    library.ggml_backend_load.restype = library.ggml_backend_dev_by_type.restype = ctypes.c_void_p
    library.ggml_backend_dev_name.restype = ctypes.c_char_p
    library.llama_backend_init()
    return library


@contextmanager
def loaded(ggml: ctypes.CDLL, variables: Mapping[str, str]) -> Iterator[None]:
    """Afterwards ggml no longer lists the device, so that other models go on as before."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        path = _plugin.plugin_path()
        ctypes.CDLL(str(path))  # never closed: models outlive ggml's own handle
        registry = ggml.ggml_backend_load(bytes(path))
        if not registry:
            raise ValueError("the plug-in has refused, and has printed why")
        try:
            yield
        finally:
            ggml.ggml_backend_unload(ctypes.c_void_p(registry))
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _gpu(ggml: ctypes.CDLL) -> str | None:
    for device in filter(None, map(ggml.ggml_backend_dev_by_type, _GPU_KINDS)):
        return str(ggml.ggml_backend_dev_name(ctypes.c_void_p(device)).decode())
    return None


def load(
    model_path: str | os.PathLike[str],
    *,
    bits: float | None = None,
    profile: ProfileChoice | None = None,
    source: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """A `llama_cpp.Llama(model_path, **options)` whose cache is compressed.

    The model's profile is measured on first use, and `bits` sets its size. `profile` is a file or a
    Profile to use instead. `source` is the tree of a llama.cpp that the plug-in does not know.
    """
    import llama_cpp

    if bits is not None and profile is not None:
        raise ValueError("give bits or profile, not both")
    for name in "flash_attn", "offload_kqv":
        if not options.pop(name, True):
            raise ValueError(f"the plug-in needs {name}=True")
    if any(
        options.get(name) not in (None, llama_cpp.GGML_TYPE_F16) for name in ("type_k", "type_v")
    ):
        raise ValueError("the plug-in compresses an f16 cache, so leave out type_k and type_v")
    model = Path(model_path)
    layout = _plugin.layout_variables(Path(source) if source else None)

    with _lock:
        ggml = host_library(llama_cpp)
        if gpu := _gpu(ggml):
            if not options.get("n_gpu_layers"):  # Llama has no way to choose our device alone
                raise ValueError(f"this llama-cpp-python uses {gpu}: the plug-in needs a CPU build")
            _plugin.say(_plugin.ON_A_GPU.format(gpu))
            return llama_cpp.Llama(str(model), flash_attn=True, **options)

        choice = profile if profile is not None else AUTO if bits is None else bits
        with tempfile.TemporaryDirectory() as folder:
            if isinstance(choice, Profile):
                choice.save(Path(folder, "profile"))
                choice = Path(folder, "profile")
            variables = {
                _plugin.PROFILE_VARIABLE: _plugin.choice_as_text(choice),
                "TURBOQUANT_LLAMA_THREADS": str(options.get("n_threads_batch") or 0),
            }
            with loaded(ggml, layout | variables):
                options["n_gpu_layers"] = -1
                return llama_cpp.Llama(str(model), flash_attn=True, **options)
