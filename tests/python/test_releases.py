"""What a release pickled keeps working, however the package is laid out."""

import dataclasses
import pickle
import pickletools
import shutil
from pathlib import Path

import numpy as np
import pytest

import oracle
import turboquant_c as tq
from turboquant_c._native.installation import HEADER, library_path

PICKLES = Path(__file__).parent / "pickles"


@pytest.fixture(params=["0.1.0"])
def stored(request):
    return pickle.loads((PICKLES / f"{request.param}.pickle").read_bytes())


@pytest.fixture
def pages():
    return pickle.loads((PICKLES / "pages.pickle").read_bytes())


def assert_only_scales_were_rounded(now, before):
    """To bfloat16, which moves a row by at most 2^-8 of its length."""
    moved, lengths = (np.linalg.norm(x, axis=-1) for x in (np.subtract(now, before), before))
    assert (moved <= 2.0**-8 * lengths).all()


def test_pickled_classes_and_functions_are_todays(stored):
    assert stored["names"] == {name: getattr(tq, name) for name in stored["names"]}
    assert (type(stored["error"]), str(stored["error"])) == (tq.CacheFileError, "cut short")


def test_a_pickled_cache_is_whole_and_continues(stored):
    cache = stored["cache"]
    assert stored["cache options"].items() <= cache.options.items()
    assert_only_scales_were_rounded(cache.decode(), stored["cache decoded"])
    token = np.ones((1, 1, 16), np.float32)
    assert np.isfinite(cache.step(token, token, token)).all() and len(cache) == 141


def test_pickled_blocks_and_pages_are_whole(stored):
    np.testing.assert_array_equal(tq.dequantize(stored["quantized"]), stored["quantized decoded"])
    page = stored["page"]
    row_page = oracle.RowPage(stored["page bytes"], page.heads[0].key_format, "tq3", True)
    assert page.heads[0].data.startswith(oracle.migrate_row_page(row_page, 16, 16).data)
    q = np.ones((1, 1, 16), np.float32)
    rebuilt = tq.Page([tq.PageHead(**vars(page.heads[0]))], 16, 16)
    np.testing.assert_array_equal(*(tq.attention(q, segments=[x]) for x in (page, rebuilt)))


@pytest.mark.parametrize("kind", ["conditioned qjl", "qjl values", "classic", "plain", "profile"])
def test_a_cache_with_a_cut_page_of_each_kind_is_whole_and_continues(pages, backend, gpu, kind):
    if gpu and kind == "plain":
        pytest.skip("the dense rotation is the CPU's")
    cache, decoded = pages["caches"][kind]
    cache = tq.KVCache.from_bytes(cache.to_bytes(), backend)
    before = np.frombuffer(decoded, np.float32).reshape(2, 1, 150, 16)
    assert_only_scales_were_rounded(cache.decode(), before)

    rows = before[:, :, :120]
    cache.step(np.ones_like(rows[0]), *rows)  # which seals the cut page again, with its old codes
    assert sum(cache.report()[0].key_pages.values()) == 2
    window_rounding = 2.0**-11 * np.abs(before).max()
    now = np.stack(cache.decode())[:, :, :150]
    assert (np.abs(now - before) <= 2.0**-8 * np.abs(before).max() + window_rounding).all()


def test_pickled_pages_of_both_kinds_attend_as_they_did(pages):
    q = np.frombuffer(pages["query"], np.float32).reshape(1, 1, 16)
    for page, attended in zip(pages["pages"], pages["attended"], strict=True):
        output = tq.attention(q, segments=[page], backend="scalar")
        assert_only_scales_were_rounded(output.ravel(), np.frombuffer(attended, np.float32))


def test_pickled_records_have_every_field(stored):
    for record in [*stored["records"], stored["quantized"], stored["page"]]:
        assert all(hasattr(record, field.name) for field in dataclasses.fields(record))


def test_new_pickles_name_no_private_module(stored):
    words = {word for _, word, _ in pickletools.genops(pickle.dumps(stored)) if type(word) is str}
    assert {word for word in words if word.startswith("turboquant_c")} == {"turboquant_c"}


def test_the_package_finds_the_library_in_its_own_folder(run_python, tmp_path, monkeypatch):
    """As a wheel lays them out."""
    package = shutil.copytree(Path(tq.__file__).parent, tmp_path / "turboquant_c")
    prefix = Path(tq.get_include()).parent
    for file in *(prefix / HEADER).parent.rglob("*.h"), library_path():
        target = package / file.relative_to(prefix)
        target.parent.mkdir(exist_ok=True, parents=True)
        shutil.copy(file, target)
    monkeypatch.delenv("TURBOQUANT_PREFIX", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert run_python("print(tq.get_include())").stdout.strip() == str(package / "include")
