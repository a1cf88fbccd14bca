"""`vllm serve` on loopback, with two tensor-parallel processes and no profile named."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from served_models import ENGINE, LAYERS, VOCABULARY, assert_same_profile, random_prompt

import turboquant_c as tq

PATIENCE_SECONDS = 1200


class Server:
    def __init__(self, process, port, log):
        self.process, self.log, self.address = process, log, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(
            base_url=f"{self.address}/v1",
            api_key="none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),  # never through a proxy
        )

    def metrics(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            text = opener.open(f"{self.address}/metrics").read().decode()
        except OSError:
            return {}
        families = text_string_to_metric_families(text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition(self.metrics()):
            is_waiting = self.process.poll() is None and time.monotonic() < deadline
            assert is_waiting, self.log.read_text()[-8000:]
            time.sleep(0.2)

    def complete(self, prompt, salt, **options):
        """Requests with different salts share no blocks."""
        more = {"cache_salt": salt, "return_token_ids": True, "return_tokens_as_token_ids": True}
        return self.client.completions.create(
            model="tiny", prompt=prompt, temperature=0, extra_body=more, **options
        )


def flag(name, value):
    name = f"--{name.replace('_', '-')}"
    if value is True:
        return name
    return f"{name}={json.dumps(value) if isinstance(value, dict) else value}"


@pytest.fixture(scope="module")
def server(llama, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {"host": "127.0.0.1", "port": port, "served_model_name": "tiny"}
    flags = [flag(*item) for item in (ENGINE | options | {"tensor_parallel_size": 2}).items()]
    log = tmp_path_factory.mktemp("server") / "log"
    with log.open("w") as file:
        process = subprocess.Popen(
            ["vllm", "serve", llama.folder, *flags],
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        server = Server(process, port, log)
        server.wait_until(bool)
        yield server
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(60)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def measured(server):
    return tq.Profile.load(next(Path(os.environ["TURBOQUANT_CACHE"]).glob("profiles/*.tqp")))


def test_it_measures_a_profile_whose_ranks_differ_in_width(server, llama, measured):
    assert_same_profile(measured, llama.profile)
    assert any(len({(x.keys, x.values) for x in layer.heads}) == 2 for layer in measured.layers)
    assert server.log.read_text().count("measuring a profile") == 1


def test_eight_concurrent_requests_each_get_what_they_get_alone(server, llama, measured, rng):
    """Both ways, two processes also give the logits of one."""
    prompts = [random_prompt(rng, n) for n in (700, 515, 387, 386, 400, 129, 30, 1)]

    def ask(prompt, salt):
        return server.complete(prompt, salt, max_tokens=3, logprobs=VOCABULARY).choices[0]

    with ThreadPoolExecutor(len(prompts)) as threads:
        together = list(threads.map(ask, prompts, ["together"] * len(prompts)))
    alone = [ask(prompt, "alone") for prompt in prompts]
    assert [x.token_ids for x in together] == [x.token_ids for x in alone]
    for answers in together, alone:
        logits = [
            [[row[f"token_id:{i}"] for i in range(VOCABULARY)] for row in x.logprobs.top_logprobs]
            for x in answers
        ]
        with llama.with_profile(measured):
            llama.assert_answers(prompts, [x.token_ids for x in answers], logits)

    pages = 2 * (3 + 2 + 1 + 1 + 1) * 2 * LAYERS
    server.wait_until(lambda metrics: metrics["tqc:sealed_pages_total"] >= pages)
    metrics = server.metrics()
    assert metrics["tqc:sealed_pages_total"] == pages
    assert metrics["tqc:bits_per_value"] == measured.bits_per_value
    assert metrics["tqc:pages_over_limit_total"] < metrics["tqc:checked_pages_total"] <= pages


def test_a_cancelled_request_frees_its_blocks(server, rng):
    generated, most = server.metrics()["vllm:generation_tokens_total"], 600
    with server.complete(random_prompt(rng, 400), "x", max_tokens=most, stream=True) as stream:
        next(stream)
        server.wait_until(lambda metrics: metrics["vllm:kv_cache_usage_perc"] > 0)
    server.wait_until(lambda metrics: metrics["vllm:kv_cache_usage_perc"] == 0)
    assert server.metrics()["vllm:generation_tokens_total"] - generated < most
