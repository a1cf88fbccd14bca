"""`turboquant-c run`, on programs that know nothing of it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest
from command_line import save_with_tokenizer
from tiny_models import build
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.import_utils import is_serve_available

from turboquant_c import hf
from turboquant_c.measure.text import default_text

RUN = [sys.executable, "-m", "turboquant_c", "run"]
OFFLINE = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK")
PATIENCE = 300  # seconds


@pytest.fixture(autouse=True)
def kept(tmp_path, monkeypatch):
    for name in OFFLINE:
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("TURBOQUANT_CACHE", str(tmp_path / "kept"))
    return tmp_path / "kept"


@contextmanager
def served(folder):
    """Gives a function that asks `transformers serve` for a greedy answer."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = [sys.executable, "-m", "transformers.cli.transformers", "serve", folder]
    serve += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(text):
        body = {"model": str(folder), "messages": [{"role": "user", "content": text}]}
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/chat/completions",
            json.dumps(body | {"max_tokens": 24, "temperature": 0}).encode(),
            {"Content-Type": "application/json"},
        )
        with direct.open(request, timeout=PATIENCE) as response:
            return json.load(response)["choices"][0]["message"]["content"]

    with subprocess.Popen([*RUN, "--min-tokens", "0", "--", *serve], process_group=0) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while True:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            yield ask
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


@pytest.mark.skipif(
    os.name != "posix" or not (is_serve_available() or os.environ.get("CI")),
    reason="needs POSIX and transformers[serving]",
)
def test_transformers_serve_which_loads_its_model_in_another_process(tmp_path, kept):
    folder = save_with_tokenizer(build("llama"), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    short, long = default_text()[:100], default_text()[:2000]
    with served(folder) as ask:
        answers = [ask(short)]
        assert not kept.exists()
        answers.append(ask(long))
        assert len(list(kept.glob("*/*.tqp"))) == 1

    model = AutoModelForCausalLM.from_pretrained(folder)

    def answer(text):
        ids = tokenizer(text, return_tensors="pt").input_ids
        return tokenizer.decode(model.generate(ids, max_new_tokens=24)[0, ids.shape[1] :]).strip()

    stock = answer(long)
    with hf.enable(model, min_tokens=0):
        assert [x.strip() for x in answers] == [answer(short), answer(long)]
    assert answers[1].strip() != stock


HARNESS = """
import sys, torch, transformers
served, refused = sys.argv[1:]
model, _ = transformers.AutoModelForCausalLM.from_pretrained(served, output_loading_info=True)
cache = model(torch.ones(1, 400).long()).cache
print(type(cache).__name__, cache.profile.bits_per_value <= 5)
transformers.AutoModel.from_pretrained(served)
print(type(transformers.BloomForCausalLM.from_pretrained(refused)(torch.ones(1, 4).long()).cache))
"""


def test_plain_calls_are_covered_and_a_model_that_is_not_says_so(folder, tmp_path):
    build("bloom").save_pretrained(tmp_path / "bloom")
    program = [sys.executable, "-c", HARNESS, folder, tmp_path / "bloom"]
    result = subprocess.run(
        [*RUN, "--bits", "5", "--min-tokens", "0", "--", *program], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("TurboQuantCache True\n") and "DynamicCache" in result.stdout
    first, second = (x for x in result.stderr.splitlines() if x.startswith("turboquant-c: "))
    assert first.endswith(f"{folder} has a compressed cache")
    assert "bloom keeps its stock cache" in second and "AttentionInterface" in second


def test_the_program_is_otherwise_left_alone(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('their own')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    code = "import sys; print(sys.argv[1:], 'torch' in sys.modules); sys.exit(7)"
    words = ["--bits", "$HOME; 'a b'", "--"]
    result = subprocess.run(
        [*RUN, "--", sys.executable, "-uc", code, *words], capture_output=True, text=True
    )
    assert result.returncode == 7
    assert result.stdout.splitlines()[-2:] == ["their own", f"{words} False"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run -- no-such-program", "no-such-program: no such program"),
        (f"run --profile absent.tqp -- {sys.executable}", "absent.tqp"),
        ("run --bits 0 -- python", "not a number above 0"),
    ],
    ids=["program", "profile", "bits"],
)
def test_a_mistake_is_one_line(command, line, message):
    status, _, errors = command(line)
    assert status and message in errors and errors.count("\n") == 1
