"""find_profile: what is kept, what is measured again, and what is refused."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import turboquant_c as tq
from turboquant_c._profiles import kept

MODEL = tq.ModelIdentity("ours", tq.ModelIdentity.digest([5, 7]), fingerprint="f")


class Measure:
    def __init__(self, model=MODEL):
        self.model, self.calls = model, 0

    def __call__(self):
        self.calls += 1
        profiler = tq.Profiler(2, self.model)
        profiler.measure(1, *np.random.default_rng(0).standard_normal((2, 2, 300, 64)))
        return profiler.profile()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TURBOQUANT_CACHE", str(tmp_path / "kept"))
    return tmp_path / "kept"


def test_a_model_is_measured_once_for_all_sizes():
    measure = Measure()
    profile = tq.find_profile("auto", MODEL, measure)
    assert tq.find_profile("auto", replace(MODEL, name="moved"), measure) == profile
    assert tq.find_profile(4, MODEL, measure) == profile.with_bits(4) != profile
    assert measure.calls == 1
    for change in ("weights", "adapters", "fingerprint", "tokens"):
        tq.find_profile("auto", replace(MODEL, **{change: "other"}), measure)
    for change in ("scales", "settings"):
        tq.find_profile("auto", replace(MODEL, **{change: (("other", 1.0),)}), measure)
    for name in ("one", "another"):
        tq.find_profile("auto", tq.ModelIdentity(name), measure)
    assert measure.calls == 9


@pytest.mark.skipif(sys.platform != "linux", reason="the variable is Linux's")
def test_the_default_folder_is_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("TURBOQUANT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    profile = tq.find_profile("auto", MODEL, Measure())
    assert list(map(tq.Profile.load, tmp_path.glob("turboquant-c/profiles/*.tqp"))) == [profile]


def test_a_damaged_file_is_replaced(folder):
    measure = Measure()
    profile = tq.find_profile("auto", MODEL, measure)
    (path,) = folder.rglob("*.tqp")
    path.write_bytes(path.read_bytes()[:-9])
    assert tq.find_profile("auto", MODEL, measure) == profile == tq.Profile.load(path)
    assert measure.calls == 2


def test_without_a_folder_threads_share_one_in_memory(folder):
    folder.write_text("a file where the folder should be")
    measure = Measure()
    with ThreadPoolExecutor(4) as pool:
        found = set(pool.map(lambda _: tq.find_profile("auto", MODEL, measure), range(8)))
    assert (len(found), measure.calls) == (1, 1)


def test_a_failed_measurement_keeps_nothing_and_holds_no_lock(folder):
    def failing():
        raise OSError("the weights are gone")

    with pytest.raises(OSError, match="weights are gone"):
        tq.find_profile("auto", MODEL, failing)
    assert not list(folder.rglob("*.tqp"))
    assert tq.find_profile("auto", MODEL, Measure()).model == MODEL


CHILD = """
import sys, time, turboquant_c as tq
from turboquant_c._profiles import kept

kept._PULSE_SECONDS = 0.05

def measure():
    print("measured", flush=True)
    time.sleep(float(sys.argv[1]))
    return tq.Profiler(3, "m").profile()

print("ready", flush=True)
sys.stdin.read()
print(len(tq.find_profile("auto", tq.ModelIdentity("m"), measure).layers))
"""


def child(seconds):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", CHILD, str(seconds)], **pipes)


def test_processes_that_start_together_measure_once():
    children = [child(0.5) for _ in range(3)]
    assert [child.stdout.readline() for child in children] == ["ready\n"] * 3
    with ThreadPoolExecutor(3) as pool:
        outputs = sorted(pool.map(lambda child: child.communicate("")[0], children))
    assert outputs == ["3\n", "3\n", "measured\n3\n"]


@pytest.mark.skipif(sys.platform == "win32", reason="it stops a process")
@pytest.mark.parametrize("stopped", [False, True])
def test_a_wait_is_announced_and_lasts_while_the_measurer_runs(stopped, monkeypatch, caplog):
    monkeypatch.setattr(kept, "_PULSE_SECONDS", 0.05)
    monkeypatch.setattr(kept, "_PATIENCE_SECONDS", 1.5)
    with child(3) as other:
        try:
            other.stdin.close()
            assert [other.stdout.readline() for _ in range(2)] == ["ready\n", "measured\n"]
            if stopped:
                other.send_signal(signal.SIGSTOP)
            tq.find_profile("auto", tq.ModelIdentity("m"), measure := Measure())
        finally:
            other.kill()
    assert "waiting for another process to measure m" in caplog.text
    assert measure.calls == stopped == ("has stopped" in caplog.text)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("wanted", [MODEL, tq.ModelIdentity("another")], ids=str)
def test_a_child_that_is_forked_while_a_thread_measures_finds_its_profile(wanted):
    began, forked = threading.Event(), threading.Event()

    def slowly():
        began.set()
        forked.wait()
        return Measure()()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(tq.find_profile, "auto", MODEL, slowly)
        began.wait()
        if not (process := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(10)
                os._exit(tq.find_profile("auto", wanted, Measure(wanted)).model != wanted)
            finally:
                os._exit(1)
        forked.set()
    assert os.waitpid(process, 0)[1] == 0


def test_the_folder_keeps_those_that_were_used_last(folder, monkeypatch):
    monkeypatch.setattr(kept, "MOST_KEPT", 3)
    tq.find_profile("auto", MODEL, measure := Measure())
    (users := folder / "profiles" / "mine.tqp").touch()
    for step in range(6):
        for path in folder.glob("profiles/*"):  # a file's clock is coarse
            os.utime(path, (path.stat().st_mtime - 1,) * 2)
        tq.find_profile("auto", MODEL, measure)
        tq.find_profile("auto", tq.ModelIdentity(f"step {step}"), Measure())
    assert measure.calls == 1 and users.exists()
    assert len({path.stem for path in folder.glob("profiles/*")}) == 3 + 1


@pytest.mark.filterwarnings("error")
def test_a_given_profile_serves_the_same_weights_in_another_engine(tmp_path):
    profile, never = Measure()(), Measure()
    profile.save(path := tmp_path / "given.tqp")
    elsewhere = tq.ModelIdentity("theirs", tq.ModelIdentity.digest([7, 5]), fingerprint="g")
    for given in (profile, path, os.fspath(path)):
        assert tq.find_profile(given, elsewhere, never, {1: (2, 64, 64)}) == profile
    assert tq.find_profile(profile, replace(MODEL, weights=""), never, {1: None}) == profile
    assert never.calls == 0


@pytest.mark.parametrize(
    "words, model, shapes",
    [
        ("weights differ", replace(MODEL, weights=tq.ModelIdentity.digest([6, 6])), None),
        ("other adapters", replace(MODEL, adapters="lora"), None),
        ("1 layers with keys and values, not 2", MODEL, {0: None, 1: None}),
        ("layer 0 has no keys", MODEL, {0: None}),
        (r"is \(2, 64, 64\), not \(2, 64, 32\)", MODEL, {1: (2, 64, 32)}),
    ],
)
def test_a_profile_for_another_model_is_refused(words, model, shapes):
    with pytest.raises(ValueError, match=rf"another model \(ours\): .*{words}"):
        tq.find_profile(Measure()(), model, Measure(), shapes)


def test_weights_that_cannot_be_compared_get_a_warning():
    with pytest.warns(UserWarning, match="only its shapes"):
        tq.find_profile(Measure()(), tq.ModelIdentity("ours in 4 bits"), Measure())


@pytest.mark.parametrize("choice", [None, True, b"auto", [3.0]])
def test_other_choices_are_refused(choice):
    with pytest.raises(TypeError, match="a size in bits"):
        tq.find_profile(choice, MODEL, Measure())
