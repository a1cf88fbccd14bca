"""Saved caches: what must load, what must be refused, and that saving never harms the old file."""

import errno
import io
import os
import signal
import stat
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cache_file import FORMAT_NUMBERS, HEADER_FIELDS, pack_file, unpack_file
from cache_helpers import make_profile, make_tokens, small_cache
from cache_model import Model, SealedHead
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
import turboquant_c as tq
from turboquant_c._kv_cache.files import read_cache, replacing, saved_bytes

VERSION_1, VERSION_2, GOLDEN = (Path(__file__).with_name(f"version-{n}.tqkv") for n in (1, 2, 3))
GOLDEN_OPTIONS = {
    "kv_heads": 2,
    "head_dim": 12,
    "value_dim": 8,
    "hot_window": 2,
    "min_tokens": 0,
    "sink_tokens": 3,
    "seed": 7,
    "softcap": 30.0,
    "sliding_window": 1000,
    "sink_logits": (0.5, -1.0),
}
FIRST_PAGE = 2 * 4 + 2 * 12 * 4 + 2 * 3 * 20 * 2  # in the body: after logits, sums and sink tokens

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def migrated_page_of_version_1():
    body, heads = unpack_file(VERSION_1.read_bytes())[1][FIRST_PAGE:], []
    at = 2 * 8
    for error, *formats, conditioned, _ in struct.iter_unpack("<f4B", body[:at]):
        keys, values = (FORMAT_NUMBERS[number] for number in formats)
        size = 128 * (oracle.row_bytes(keys, 12) + oracle.row_bytes(values, 8)) + 4 * 12
        row_page = oracle.RowPage(bytes(body[at : at + size]), keys, values, conditioned)
        heads.append(SealedHead(oracle.migrate_row_page(row_page, 12, 8), error))
        at += size
    return heads


def golden_model(version=3):
    """Its tokens come from integer arithmetic, so that no release of numpy changes them."""
    count = 140 if version == 1 else 400
    counts = np.arange(2 * count * 32, dtype=np.int64)
    noise = (counts**2 * 40503 % 65521 / 16384 - 2).reshape(2, count, 32)
    q, k, v = np.split(noise.astype(np.float32), [12, 24], axis=-1)
    k[1] *= 8  # so that the guard widens this head
    model = Model(**GOLDEN_OPTIONS, **{"rope": "half"} if version > 1 else {})
    model.step(q, k, v)
    if version > 1:
        model.truncate(270)
    else:
        model.hold(3, migrated_page_of_version_1())
    return model


def test_a_golden_file_is_what_the_specification_describes():
    assert GOLDEN.read_bytes() == golden_model().to_bytes()


@pytest.mark.parametrize(
    ("version", "path", "pages"),
    [
        (1, VERSION_1, [{"tq3": 1}, {"tq8": 1}]),
        (2, VERSION_2, [{"tq3": 2}, {"tq6": 2}]),
        (3, GOLDEN, [{"tq3": 2}, {"tq6": 2}]),
    ],
)
def test_a_golden_file_loads_and_continues(backend, rng, version, path, pages):
    cache, model = tq.KVCache.load(path, backend=backend), golden_model(version)
    assert cache.options.items() >= GOLDEN_OPTIONS.items()
    assert [head.key_pages for head in cache.report()] == pages
    for actual, expected in zip(cache.decode(), model.decode(), strict=True):
        oracle.assert_same_bits(actual, np.ascontiguousarray(expected))
    for length in (len(model), 100):  # new pages after the old ones, then a cut into the first
        assert cache.to_bytes() == model.to_bytes()
        tokens = make_tokens(rng, 140, group=1, **GOLDEN_OPTIONS)
        for each in cache, model:
            each.truncate(length)
        output, (expected, _) = cache.step(*tokens), model.step(*tokens)
        # An eighth of tq3's relative error.
        assert oracle.rms(output - expected) < 0.18 / 8 * oracle.rms(expected)
        cache = tq.KVCache.from_bytes(cache.to_bytes(), backend)
    assert cache.to_bytes() == model.to_bytes()


def test_a_saved_cache_carries_its_profile(rng):
    profile = make_profile(rng, [("tq2", "exact"), ("tq5", "tq4")])
    data = small_cache(None, make_tokens(rng, 300), profile=profile).to_bytes()
    assert tq.KVCache.from_bytes(data).options["profile"] == profile
    for at, byte, cause in (0, 7, "a format"), (11, 0xFF, "a gain"), (41, 0, "a balance"):
        fields, body = unpack_file(data)
        body[at] = byte
        with pytest.raises(tq.CacheFileError, match=f"head 0 of the profile has {cause}"):
            tq.KVCache.from_bytes(pack_file(fields, body))


def test_a_loaded_cache_continues_like_one_that_was_never_saved(backend, rng, tmp_path):
    options = {"seed": 1234, "keys": "tq2", "window_dtype": "bfloat16", "sliding_window": 250}
    cache, path = small_cache(None, make_tokens(rng, 420), **options), tmp_path / "ünï 缓存.tqkv"
    cache.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == cache.to_bytes()
    loaded = tq.KVCache.load(path, backend=backend)
    assert loaded.options == cache.options
    q, k, v = make_tokens(rng, 140)
    for each in cache, loaded:
        each.append(k, v, q)
    assert loaded.to_bytes() == cache.to_bytes()


def test_every_cut_is_refused():
    data = GOLDEN.read_bytes()
    for length in [*range(200), *range(200, len(data), 97), len(data) - 1]:
        with pytest.raises(tq.CacheFileError, match="cut short"):
            tq.KVCache.from_bytes(data[:length])


def test_every_changed_byte_is_refused():
    data = GOLDEN.read_bytes()
    for index in [*range(300), *range(300, len(data), 13), *range(len(data) - 8, len(data))]:
        changed = bytearray(data)
        changed[index] ^= 1 << index % 8
        cause = "not a saved cache" if index < 8 else "newer|changed" if index < 12 else "changed"
        with pytest.raises(tq.CacheFileError, match=cause):
            tq.KVCache.from_bytes(changed)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data + b"\n", "has changed"),
        (lambda data: data.replace(b"\r\n", b"\n"), "not a saved cache"),
        (lambda data: b"\x93NUMPY" + bytes(200), "not a saved cache"),
        (lambda data: data[:8] + b"\4" + data[9:], "version 4, newer than"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, damage, cause):
    path = tmp_path / "cache"
    path.write_bytes(damage(GOLDEN.read_bytes()))
    with pytest.raises(tq.CacheFileError, match=cause):
        tq.KVCache.load(path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"keys": 99}, "newer release: key_format"),
        ({"rotation": 2}, "newer release: rotation"),
        ({"condition_keys": 15}, "out of range"),
        ({"value_dim": 0}, "out of range"),
        ({"kv_heads": 65536, "head_dim": 4096, "sink_logit_count": 0}, "more than it holds"),
        ({"sink_logit_count": 2**32 - 1}, "more than it holds"),
        ({"length": 271}, "more than it holds"),
        ({"length": 269, "kept_rows": 10}, "more than it describes"),
        ({"length": 2**31 - 1}, "counts disagree"),
        ({"first_held": 3}, "counts disagree"),
        ({"window_start": 3}, "counts disagree"),
        ({"window_start": 132}, "counts disagree"),
        ({"kept_rows": 12}, "counts disagree"),
        ({"kept_rows": 0}, "malformed"),
        ({"rope_dim": 13}, "rope"),
        ({"condition_keys": 0}, "entry"),
        ({"observed": 2**63}, "counts disagree"),
        ({"max_logit_error": np.inf}, "formats that its options rule out"),
        ({8: np.float32(-1)}, "a query sum"),
        ({FIRST_PAGE - 2: np.float16("inf")}, "a key"),
        ({FIRST_PAGE: np.float32("nan")}, "entry"),
        ({FIRST_PAGE + 4: np.uint8(200)}, "formats"),
        ({FIRST_PAGE + 6: np.uint8(1)}, "entry"),
        ({FIRST_PAGE + 7: np.uint8(0)}, "no balance"),
        ({FIRST_PAGE + 8: np.uint16(0)}, "a balance"),
    ],
    ids=str,
)
def test_good_checksums_do_not_excuse_bad_contents(changes, cause):
    fields, body = unpack_file(GOLDEN.read_bytes())
    for where, value in changes.items():
        if where in fields:
            fields[where] = value
        else:
            body[where : where + value.nbytes] = value.tobytes()
    with pytest.raises(tq.CacheFileError, match=cause):
        tq.KVCache.from_bytes(pack_file(fields, body))


@settings(max_examples=8 * settings().max_examples)
@given(
    st.dictionaries(st.sampled_from(HEADER_FIELDS[2][2:]), st.integers(0, 255), max_size=2),
    st.dictionaries(st.integers(0, 20_000), st.sampled_from([0, 0x7F, 0x80, 0xFF])),
)
def test_whatever_loads_can_be_used(changed_fields, changed_bytes):
    fields, body = unpack_file(GOLDEN.read_bytes())
    for index, byte in changed_bytes.items():
        body[index] = byte
    data = pack_file(fields | changed_fields, body)
    try:
        cache = tq.KVCache.from_bytes(data)
    except tq.CacheFileError:
        return
    assert cache.to_bytes() == data
    tokens = make_tokens(np.random.default_rng(0), 130, group=1, **cache.options)
    try:
        assert np.isfinite(cache.step(*tokens)).all()
        assert np.isfinite(cache.decode()[0]).all()
    except ValueError as error:
        assert "finite" in str(error) or "overflows" in str(error)
    except MemoryError:
        assert changed_fields["max_bytes"]


def test_paths_that_cannot_serve(tmp_path):
    cache = small_cache()
    for call in cache.save, tq.KVCache.load:
        with pytest.raises(FileNotFoundError, match="missing"):
            call(tmp_path / "missing" / "cache")
        with pytest.raises(IsADirectoryError):
            call(tmp_path)
        with pytest.raises(OSError) as caught:
            call(tmp_path / ("x" * 5000))
        assert caught.value.errno == errno.ENAMETOOLONG
    assert not list(tmp_path.iterdir())
    cache.save(tmp_path / ("x" * 255))


@posix
def test_a_pipe_is_neither_replaced_nor_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for call in small_cache().save, tq.KVCache.load:
        with pytest.raises(OSError, match="not a regular file"):
            call(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


@posix
def test_saving_keeps_a_link_and_the_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    small_cache().save(link)
    assert link.is_symlink()
    assert target.read_bytes() == small_cache().to_bytes()
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


# A limit on file size stands in for a full disk. Unless its signal is ignored, it also kills.
SAVE = "import sys, turboquant_c as tq; tq.KVCache(1, 64).save(sys.argv[1])"
SAVE_WITH_LIMIT = """
import resource, signal, sys
import turboquant_c as tq
cache = tq.KVCache.load(sys.argv[1])
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[3]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
try:
    cache.save(sys.argv[2])
except OSError as error:
    sys.exit(error.errno)
"""


@posix
@pytest.mark.parametrize("killed", [False, True], ids=["full disk", "killed"])
def test_a_failed_save_leaves_the_old_file_whole(tmp_path, killed):
    path = tmp_path / "cache"
    path.write_bytes(b"the old file")
    handler = "SIG_DFL" if killed else "SIG_IGN"
    result = subprocess.run([sys.executable, "-c", SAVE_WITH_LIMIT, GOLDEN, path, handler])
    assert result.returncode == (-signal.SIGXFSZ if killed else errno.EFBIG)
    assert path.read_bytes() == b"the old file"
    if killed and not has_unnamed_files(tmp_path):
        small_cache().save(path)
    assert list(tmp_path.iterdir()) == [path]


def has_unnamed_files(folder):
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY))
    except (AttributeError, OSError):
        return False
    return True


@posix
def test_a_save_removes_what_killed_saves_left_and_nothing_else(tmp_path):
    import fcntl

    spared = [".tq-2-0.tmp", ".tq-notes.tmp", ".tq-1-0.tmp.bak", "tq-1-0.tmp"]
    for name in [".tq-1-0.tmp", f".tq-{os.getpid()}-0.tmp", *spared]:
        (tmp_path / name).touch()
    with (tmp_path / spared[0]).open("wb") as being_written:
        fcntl.flock(being_written, fcntl.LOCK_EX)
        small_cache().save(tmp_path / "cache")
    assert {path.name for path in tmp_path.iterdir()} == {"cache", *spared}


@posix
def test_later_saves_do_not_list_the_folder(tmp_path):
    small_cache().save(tmp_path / "first")
    (tmp_path / ".tq-1-0.tmp").touch()
    small_cache().save(tmp_path / "second")
    assert (tmp_path / ".tq-1-0.tmp").exists()
    subprocess.run([sys.executable, "-c", SAVE, tmp_path / "third"], check=True)
    assert {path.name for path in tmp_path.iterdir()} == {"first", "second", "third"}


def test_threads_save_to_one_folder_at_once(tmp_path):
    cache = small_cache()
    paths = [tmp_path / str(turn % 4) for turn in range(64)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda path: cache.fork().save(path), paths))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == dict.fromkeys(
        paths, cache.to_bytes()
    )


@posix
def test_saving_writes_through_links_to_a_file_that_does_not_exist_yet(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "first").symlink_to("folder/second")
    (tmp_path / "folder/second").symlink_to("../target")
    small_cache().save(tmp_path / "first")
    assert (tmp_path / "first").is_symlink() and (tmp_path / "folder/second").is_symlink()
    assert (tmp_path / "target").read_bytes() == small_cache().to_bytes()

    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError) as caught:
        small_cache().save(tmp_path / "loop")
    assert caught.value.errno == errno.ELOOP


def test_caches_go_into_a_file_of_another_layout(tmp_path):
    path, cache = tmp_path / "both", tq.KVCache.load(GOLDEN)
    whole = cache.to_bytes()
    with replacing(path) as file:
        file.write(b"start")
        file.write_cache(cache)
        assert not path.exists()
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"never finished")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"start" + whole
    assert saved_bytes(cache) == len(whole)
    with path.open("rb") as source:
        assert read_cache(source, 5, len(whole)).to_bytes() == whole
        with pytest.raises(tq.CacheFileError, match="cut short"):
            read_cache(source, len(whole), len(whole))
    with path.open("ab") as unreadable, pytest.raises(io.UnsupportedOperation):
        read_cache(unreadable, 5, len(whole))


if __name__ == "__main__":
    GOLDEN.write_bytes(golden_model().to_bytes())
