"""`profile`, and `eval`, `bench` and `plan` with profiles and budgets."""

import re
from pathlib import Path

import pytest
import torch
from command_line import read_json, save_with_tokenizer
from tiny_models import build, filled, tiny, tokens
from transformers import AutoModelForCausalLM

import turboquant_c as tq
from turboquant_c import hf
from turboquant_c.cli.options import size_in_bytes


@pytest.fixture(scope="module")
def profile(folder):
    return hf.measure_profile(AutoModelForCausalLM.from_pretrained(folder))


@pytest.fixture
def saved(profile, tmp_path):
    profile.save(tmp_path / "my.tqp")


def test_profile_writes_what_is_measured(command, folder, profile):
    status, out, _ = command("profile --model MODEL --plot widths.svg")
    assert status == 0
    assert tq.Profile.load(f"{folder.name}.tqp").layers == profile.layers
    assert f"{profile.bits_per_value:.2f} bits a value" in out
    sizes = [float(x) for x in re.findall(r"layer \d, head \d +\S+ +\S+ +(\S+)", out)]
    assert len(sizes) == 4
    assert sizes == sorted(sizes, reverse=True)
    assert sum(sizes) / 4 == pytest.approx(profile.bits_per_value, abs=0.005)  # as printed
    assert "KV head" in Path("widths.svg").read_text()


def test_profile_of_another_size(command, profile):
    assert command("profile --model MODEL --bits 6 --output 6.tqp")[0] == 0
    assert command("profile --model MODEL --tolerance 0.1 --output loose.tqp")[0] == 0
    assert tq.Profile.load("6.tqp").layers == profile.with_bits(6).layers != profile.layers
    assert tq.Profile.load("loose.tqp").layers == profile.with_tolerance(0.1).layers


@pytest.mark.parametrize(
    "line",
    [
        "profile --model MODEL --output my.tqp --bits {}",
        "eval --model MODEL --context 640 --samples 1 --task text --setting {}",
        "plan --profile my.tqp --bits {}",
    ],
)
def test_a_size_that_is_ruled_out_names_one_that_works(command, saved, line):
    before = Path("my.tqp").read_bytes()
    status, _, err = command(line.format(1.5))
    assert (status, Path("my.tqp").read_bytes()) == (1, before)
    smallest = float(re.search(r"smallest size that is possible is (\S+)", err)[1])
    assert command(line.format(round(smallest - 0.01, 2)))[0] == 1
    assert command(line.format(smallest))[0] == 0


def test_eval_takes_auto_a_size_and_a_file(command, profile, tmp_path):
    profile.save(tmp_path / "a,b.tqp")
    settings = "auto 6 a,b.tqp a,b.tqp,hot_window=0 tq3,max_logit_error=None tq3_qjl,plain q8_0"
    line = f"eval --model MODEL --context 640 --samples 1 --output eval.json --setting {settings}"
    status, out, _ = command(line)
    assert status == 0
    report = read_json("eval.json")
    auto, sized, file, cold, tq3, qjl, q8_0 = report["results"]
    assert [x["options"]["profile"] for x in (auto, sized, cold)] == ["auto", 6, "a,b.tqp"]
    assert auto["bits_per_value"] == pytest.approx(profile.bits_per_value)
    assert sized["bits_per_value"] == pytest.approx(profile.with_bits(6).bits_per_value)
    # A head of 32 fills a block of 64: its codes, a scale a row, and a mean for 128 tokens.
    assert tq3["bits_per_value"] == pytest.approx(2 * (3 + 16 / 64 + 16 / 128))
    assert qjl["bits_per_value"] == 8 * tq.row_bytes("tq3_qjl", 32) / 32 + 2 * 16 / 128
    assert q8_0["bits_per_value"] == 8.5
    for task in ("text", "recall", "facts"):
        assert file[task] == auto[task]
        assert report["control"][task]["kl"]["mean"] < 1e-6 < auto[task]["kl"]["mean"]  # float32
    assert cold["bytes_per_token"] < file["bytes_per_token"]
    assert re.search(r"\ncontrol +0\.0000", out)


def test_eval_draws_a_curve_by_default(command):
    line = "eval --model MODEL --context 640 --samples 1 --task recall"
    assert command(f"{line} --no-control --output eval.json --plot eval.svg")[0] == 0
    report = read_json("eval.json")
    results = {each["setting"]: each for each in report["results"]}
    assert (report["control"], results["auto"]["text"]) == (None, None)
    curve = [each for each in results.values() if "profile" in (each["options"] or {})]
    curve.sort(key=lambda each: each["bits_per_value"])
    assert len(curve) >= 3
    assert curve[0]["recall"]["kl"]["mean"] > curve[-1]["recall"]["kl"]["mean"]
    drawing = Path("eval.svg").read_text()
    assert all(label in drawing for label in ("KiB held", "profile", "q4_0, simulated", "q8_0"))


def test_the_control_shows_the_noise_of_bfloat16(command):
    line = "eval --model MODEL --context 640 --samples 2 --task text --setting tq8"
    assert command(f"{line} --dtype bfloat16 --output eval.json")[0] == 0
    report = read_json("eval.json")
    noise, (score,) = report["control"]["text"]["kl"], [x["text"] for x in report["results"]]
    assert noise["mean"] > 1e-5  # ten times float32's bound above
    assert score["kl_beyond_control"]["mean"] == pytest.approx(score["kl"]["mean"] - noise["mean"])


@pytest.mark.usefixtures("one_process")
def test_bench_has_auto_among_its_defaults(command, profile):
    line = "bench --model MODEL --workload medium-2k --max-tokens 2 --runs 1 --warmup 0"
    assert command(line)[0] == 0
    runs = read_json("benchmark_results.json")["runs"]
    assert [run["cache"] for run in runs] == ["stock", "tq3", "auto"]
    assert command(f"{line} --turbo-only --setting 6,min_tokens=0")[0] == 0
    (run,) = read_json("benchmark_results.json")["runs"]
    assert run["bits_per_value"] == pytest.approx(profile.with_bits(6).bits_per_value)


DAMAGE = {
    "cut short": lambda data: data[:-9],
    "newer than this release": lambda data: data[:8] + b"\2" + data[9:],
    "checksum": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "copy it as a binary file": lambda data: data.replace(b"\n", b"\r\n"),
    "not a profile": lambda data: b"GGUF" + data,
}


@pytest.mark.parametrize("message", DAMAGE)
@pytest.mark.parametrize("line", ["eval --setting", "bench --setting", "plan --profile"])
def test_a_damaged_file_is_named(command, profile, line, message):
    Path("my.tqp").write_bytes(DAMAGE[message](profile.to_bytes()))
    status, _, err = command(f"{line} my.tqp --model MODEL")
    assert (status, err.count("\n")) == (1, 1)
    assert re.search(f"my.tqp: .*{message}", err)


@pytest.mark.usefixtures("saved")
def test_another_models_profile_is_refused(command, tmp_path):
    save_with_tokenizer(build("llama", seed=1, num_key_value_heads=2, head_dim=32), "twin")
    save_with_tokenizer(tiny("gpt2"), "gpt2")
    for line in (
        "eval --model twin --setting my.tqp",
        "eval --model gpt2 --setting my.tqp",
        "plan --model gpt2 --profile my.tqp",
        "plan --layers 3 --kv-heads 2 --head-dim 32 --profile my.tqp",
    ):
        status, _, err = command(line)
        assert status == 1
        assert "the profile is for another model" in err


def reaches(model, count, **options):
    """Whether a cache gets so far, in two long steps and then token by token."""
    ids = tokens(count)
    try:
        cache = filled(model, ids[:, :300], **options)
        for part in (ids[:, 300:-4], *ids[:, -4:].split(1, dim=1)):
            model(part, cache=cache)
    except MemoryError:
        return False
    return True


@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma4_text", "qwen3_5_text"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_plan_gives_the_peak_that_a_cache_reaches(command, name, dtype):
    save_with_tokenizer(tiny(name), "model")
    line = "plan --model model --profile auto --min-tokens 900 --context 1000 --output plan.json"
    assert command(f"{line} --dtype {dtype}")[::2] == (0, "")
    least, most = read_json("plan.json")["contexts"][0]["cache"]["profile"]
    model = AutoModelForCausalLM.from_pretrained("model", dtype=getattr(torch, dtype))
    cache, ids = hf.TurboQuantCache(model, profile="auto", min_tokens=900), tokens(1000)
    sizes = []
    for part in ids.split([890, 9, 1, 100], dim=1):
        model(part, cache=cache)
        sizes.append(cache.nbytes)
    assert sizes[-1] < max(sizes) <= least == most
    # Within a step a layer holds up to a page more, and a sliding one peaks at another time.
    page = sum(x.kv_heads * 128 * 2 * x.head_dim for x in cache.profile.layers if x)
    assert most - max(sizes) <= page * model.dtype.itemsize


@pytest.mark.parametrize("budget", [550_000, 600_000])
def test_the_budgets_context_fits_and_one_more_token_does_not(command, saved, folder, budget):
    line = f"plan --model MODEL --profile my.tqp --min-tokens 0 --budget {budget}"
    assert command(f"{line} --output plan.json")[0] == 0
    fits = read_json("plan.json")["longest"]
    assert fits["uncompressed"]["tokens"] == budget // (2 * 2 * 2 * 32 * 4)
    count, model = fits["profile"]["tokens"], AutoModelForCausalLM.from_pretrained(folder)
    assert fits["uncompressed"]["tokens"] < count < 2048
    options = {"profile": "my.tqp", "min_tokens": 0, "max_bytes": budget}
    assert reaches(model, count, **options)
    assert not reaches(model, count + 1, **options)


def test_a_budget_is_shared_by_the_batch_and_ends_at_the_models_limit(command):
    def longest(line):
        assert command(f"plan {line} --output plan.json")[0] == 0
        return read_json("plan.json")["longest"]["tq3"]

    shapes = "--layers 32 --kv-heads 8 --head-dim 128"
    one, four = longest(f"{shapes} --budget 2GiB"), longest(f"{shapes} --budget 8GiB --batch 4")
    assert four == one | {"bytes": 4 * one["bytes"]}
    assert one["bytes"] <= 2 << 30
    assert 16384 < one["tokens"] < one["tokens_if_none_widen"]  # float16 has room for 16K
    assert longest(f"{shapes} --budget 1KiB")["tokens"] == 0
    assert longest("--model MODEL --budget 1GiB")["tokens"] == 2048


def test_the_requests_that_fit(command, saved, folder):
    line = "plan --profile my.tqp --dtype float32 --budget 8MiB --context 1K --output plan.json"
    status, out, _ = command(line)
    (row,) = read_json("plan.json")["requests"]
    assert (status, row["bfloat16"], row["fp8"]) == (0, 16, 32)  # 256 values a token
    count, most = row["cache"]["profile"]
    assert re.search(rf"1K +16 +32 +{most}\n", out)
    model, options = AutoModelForCausalLM.from_pretrained(folder), {"profile": "my.tqp"}
    assert reaches(model, 1024, max_bytes=(8 << 20) // count, min_tokens=0, **options)
    assert not reaches(model, 1024, max_bytes=(8 << 20) // (count + 1), min_tokens=0, **options)


@pytest.mark.parametrize("tolerance", [1e-4, 1e-3, 1e-1])
def test_a_size_in_bits_plans_as_a_profile_of_that_size(command, profile, tolerance):
    sized = profile.with_tolerance(tolerance)
    sized.save("my.tqp")
    figures = []
    for way in ("--profile my.tqp", f"--bits {sized.bits_per_value}"):
        line = "plan --layers 2 --kv-heads 2 --head-dim 32 --context 2K 64K --output plan.json"
        assert command(f"{line} {way}")[0] == 0
        figures.append([row["cache"]["profile"][1] for row in read_json("plan.json")["contexts"]])
    assert figures[1] == pytest.approx(figures[0], abs=1)  # a blend is rounded up


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GiB", 2 << 30), ("2g", 2 << 30), ("1.5 GB", 15 * 10**8), ("512Mi", 512 << 20), ("7B", 7)],
)
def test_sizes(text, size):
    assert size_in_bytes(text) == size
