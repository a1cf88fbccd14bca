"""`eval`, `bench` and `profile` with `--engine mlx`."""

import json
import pickle

import mlx.core as mx
import pytest
from mlx_lm import load, stream_generate

import turboquant_c as tq
from turboquant_c import mlx
from turboquant_c.cli import main
from turboquant_c.measure import speed
from turboquant_c.measure.text import default_text


@pytest.fixture
def command(model_folder, tmp_path):
    """Runs one, and gives the path of what it wrote."""

    def run(name, *flags, engine="mlx"):
        output = tmp_path / f"{name}-{engine}"
        common = ["--model", model_folder, "--engine", engine, "--output", str(output)]
        assert main([name, *common, "--device", "cpu", *flags]) == 0
        return output

    device = mx.default_device()
    yield run
    mx.set_default_device(device)
    mlx._routing.uninstall()


def test_eval_agrees_with_transformers(command):
    pytest.importorskip("torch")
    profile = str(command("profile", "--bits", "3"))
    assert 2.5 < tq.Profile.load(profile).bits_per_value <= 3
    flags = ["--context", "640", "--samples", "1", "--min-tokens", "0", "--task", "text", "recall"]
    flags += ["--setting", f"{profile},hot_window=16", "tq2,hot_window=16", "q4_0,window"]
    ours, theirs = (
        json.loads(command("eval", *flags, engine=engine).read_text())
        for engine in ("mlx", "transformers")
    )
    assert ours["engine"] == "mlx" and ours.keys() == theirs.keys()
    for one, other in zip(ours["results"], theirs["results"], strict=True):
        for name in ("setting", "bytes_per_token", "ratio_to_float16", "bits_per_value"):
            assert one[name] == other[name]
        for task in ("text", "recall"):
            perplexity = other[task]["baseline_perplexity"]
            assert one[task]["baseline_perplexity"] == pytest.approx(perplexity, rel=1e-4)
            # The engines round differently, which moves few codes. One bit less would quadruple it.
            assert one[task]["kl"]["mean"] == pytest.approx(other[task]["kl"]["mean"], rel=0.1)
            assert one[task]["kl"]["mean"] > ours["control"][task]["kl"]["mean"]


def test_bench(command, model_folder, monkeypatch, capsys):
    def in_this_process(function, *arguments):
        return function(*pickle.loads(pickle.dumps(arguments)))

    monkeypatch.setattr(speed, "in_new_process", in_this_process)
    flags = ["--workload", "short-256", "--runs", "1", "--max-tokens", "5"]
    report = command("bench", *flags, "--setting", "3,min_tokens=0,hot_window=16").read_text()
    stock, ours = json.loads(report)["runs"]
    assert "fp16 / KV" in capsys.readouterr().out

    model, tokenizer = load(model_folder)
    prompt = tokenizer.encode(default_text()[:256])
    expected = [each.token for each in stream_generate(model, tokenizer, prompt, 5)]
    assert stock["output"] == tokenizer.decode(expected)
    assert not stock["compressed"] and ours["bits_per_value"] <= 3
    # Two layers of keys and values, of 2 x 64 floats a token. mlx-lm grows by 256 tokens.
    assert stock["kv_bytes"] == 2 * 2 * 2 * 64 * 4 * 512 > ours["kv_bytes"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--device", "cuda"], "MLX takes cpu, gpu, metal"), (["--model", "./none"], "no folder")],
)
def test_mistakes(flags, message, model_folder, capsys):
    assert main(["eval", "--engine", "mlx", "--model", model_folder, *flags]) == 1
    assert message in capsys.readouterr().err
