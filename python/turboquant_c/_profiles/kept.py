"""The folder of profiles that have been measured, which processes and threads share."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, replace
from pathlib import Path

from .._native.library import VERSION, CacheFileError, lib, text
from .identity import ModelIdentity, digest_of
from .profile import Profile

MOST_KEPT = 64
_PULSE_SECONDS = 1.0  # how often a measurer shows that it is running
_PATIENCE_SECONDS = 15.0  # after so long with no pulse, it counts as stopped
_OUR_FILE = re.compile(r"([0-9a-f]{32}|gguf-[0-9a-f]+)\.(tqp|lock|pulse)")  # the plug-in's too

_logger = logging.getLogger("turboquant_c")
_unkept: dict[Path, Profile] = {}  # those that could not be written
_turns: dict[Path, threading.Lock] = {}
if hasattr(os, "register_at_fork"):  # a child has none of the threads that hold them
    os.register_at_fork(after_in_child=_turns.clear)


def cache_folder() -> Path:
    import platformdirs

    given = os.environ.get("TURBOQUANT_CACHE")
    return Path(given or platformdirs.user_cache_dir("turboquant-c", appauthor=False))


def kept_path(model: ModelIdentity) -> Path:
    """Another release or text might measure otherwise, so each has files of its own."""
    known = replace(model, name="") if model.fingerprint else model
    key = digest_of((VERSION, text(lib.tq_profile_text()), astuple(known)))
    return cache_folder() / "profiles" / f"{key}.tqp"


def kept_or_measured(model: ModelIdentity, measure: Callable[[], Profile]) -> Profile:
    path = kept_path(model)
    if profile := _kept(path):
        return profile
    with _turn_among_threads(path, model), _turn_among_processes(path, model):
        if profile := _kept(path):
            return profile
        with _pulse(path.with_suffix(".pulse")):
            profile = measure()
        _keep(profile, path)
        return profile


def kept_for_any_tokenizer(model: ModelIdentity) -> Profile | None:
    """For a caller that has no tokenizer: the model's kept profile, if it has just one."""
    found = []
    for path in kept_path(model).parent.glob("*.tqp"):
        with suppress(OSError, CacheFileError):
            profile = Profile.load(path)
            if kept_path(replace(model, tokens=profile.model.tokens)) == path:
                found.append(profile)
    return found[0] if len(found) == 1 else None


def _kept(path: Path) -> Profile | None:
    try:
        profile = Profile.load(path)
    except (OSError, CacheFileError):
        return _unkept.get(path)
    with suppress(OSError):
        os.utime(path)  # the least recently used go first
    return profile


def _keep(profile: Profile, path: Path) -> None:
    try:
        profile.save(path)
    except OSError:
        _unkept[path] = profile
        for oldest in list(_unkept)[:-MOST_KEPT]:
            _unkept.pop(oldest, None)
        return
    with suppress(OSError):  # another process is removing them too
        _remove_least_used(path.parent)


def _remove_least_used(folder: Path) -> None:
    files = [path for path in folder.iterdir() if _OUR_FILE.fullmatch(path.name)]
    files.sort(key=lambda path: path.stat().st_mtime_ns, reverse=True)
    recent = list(dict.fromkeys(path.stem for path in files))[:MOST_KEPT]
    for path in files:
        if path.stem not in recent:
            path.unlink()


@contextmanager
def _turn_among_threads(path: Path, model: ModelIdentity) -> Iterator[None]:
    turn = _turns.setdefault(path, threading.Lock())
    if not turn.acquire(timeout=_PULSE_SECONDS):
        _logger.warning("turboquant: waiting for another thread to measure %s", model)
        turn.acquire()
    try:
        yield
    finally:
        _turns.pop(path, None)
        turn.release()


@contextmanager
def _turn_among_processes(path: Path, model: ModelIdentity) -> Iterator[None]:
    """The lock only saves work, so one that cannot be had is done without."""
    from filelock import FileLock, Timeout

    lock, pulse = FileLock(path.with_suffix(".lock")), path.with_suffix(".pulse")

    def acquired() -> bool:
        with suppress(Timeout):
            lock.acquire(timeout=_PULSE_SECONDS)
        return lock.is_locked

    try:
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            if not acquired():
                _logger.warning("turboquant: waiting for another process to measure %s", model)
                if not _while_pulsing(pulse, acquired):
                    _logger.warning("turboquant: that process has stopped, so this one measures")
        yield
    finally:
        lock.release()


def _while_pulsing(pulse: Path, acquired: Callable[[], bool]) -> bool:
    """It goes by our own clock, since the file's may be another machine's."""
    last, deadline = None, time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        if acquired():
            return True
        with suppress(OSError):
            if (now := pulse.stat().st_mtime_ns) != last:
                last, deadline = now, time.monotonic() + _PATIENCE_SECONDS
    return False


@contextmanager
def _pulse(path: Path) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        with suppress(OSError):
            while not done.wait(_PULSE_SECONDS):
                path.touch()
            path.unlink()

    thread = threading.Thread(target=beat, name="turboquant pulse", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
