"""A GPU's module that was not built is named at once, with the command that builds it."""

import pytest

import turboquant_c as tq
from turboquant_c._native.context import require_module
from turboquant_c._native.installation import library_path


@pytest.fixture
def unbuilt(monkeypatch):
    monkeypatch.delenv("TURBOQUANT_MODULE_PATH", raising=False)
    beside = library_path().parent
    return next(x for x in ("cuda", "metal") if not (beside / f"libturboquant-{x}.so").exists())


def test_the_error_holds_the_command(unbuilt):
    command = rf"`pip install \. -Ccmake\.define\.TQ_{unbuilt.upper()}=ON`"
    with pytest.raises(tq.BackendUnavailableError, match=command):
        require_module(unbuilt)


def test_a_module_that_is_there_is_not_opened(unbuilt, tmp_path, monkeypatch):
    (tmp_path / f"libturboquant-{unbuilt}.so").write_text("it would not load")
    monkeypatch.setenv("TURBOQUANT_MODULE_PATH", str(tmp_path))
    assert require_module(unbuilt) is None
