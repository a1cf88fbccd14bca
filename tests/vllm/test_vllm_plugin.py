"""The entry point costs nothing and breaks nothing unless `tqc` is chosen."""

import sys
from importlib import metadata

import pytest
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

import turboquant_c_vllm

CUSTOM = AttentionBackendEnum.CUSTOM


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "turboquant_c"]:
        monkeypatch.delitem(sys.modules, name)
    CUSTOM.clear_override()
    yield
    monkeypatch.undo()
    CUSTOM.clear_override()
    turboquant_c_vllm.register()


def test_it_loads_nothing_of_the_library():
    (entry,) = metadata.entry_points(group="vllm.general_plugins", name="turboquant_c")
    entry.load()()
    assert CUSTOM.get_path() == "turboquant_c.vllm.TurboQuantBackend"
    assert "turboquant_c" not in sys.modules


def test_it_leaves_another_custom_back_end_alone():
    register_backend(CUSTOM, "another.Backend")
    turboquant_c_vllm.register()
    assert CUSTOM.get_path() == "another.Backend"


def test_a_release_that_lacks_a_hook_is_refused_only_if_chosen(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "0.360.0")
    monkeypatch.delattr("vllm.config.cache.register_kv_cache_dtype")
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "model"])
    turboquant_c_vllm.register()
    for flags in ["--kv-cache-dtype", "tqc"], ["--kv-cache-dtype=tqc"]:
        monkeypatch.setattr(sys, "argv", ["vllm", "serve", "model", *flags])
        with pytest.raises(ImportError, match=r"vLLM 0\.360\.0: .*'register_kv_cache_dtype'"):
            turboquant_c_vllm.register()
