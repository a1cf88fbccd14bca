"""The command line: `demo`, `info`, and how errors reach the user."""

import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import turboquant_c as tq
from oracle.accuracy import FLOAT_FLOOR
from turboquant_c._native.library import lib
from turboquant_c.cli import demo_formats, demo_measures, demo_profile, main
from turboquant_c.cli.demo_inputs import SAMPLE
from turboquant_c.cli.demo_roles import role_of


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, with short timings. Gives status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo_formats, "TIMED_VALUES", 1)
    monkeypatch.setattr(demo_measures, "MOST_ROUNDS", 1)
    monkeypatch.setattr(demo_profile, "TOKENS", 2560)

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def measured(command):
    def run(arguments=""):
        status, out, err = command(f"demo --formats --json {arguments}")
        assert (status, err) == (0, "")
        return {
            row["storage"]: (row["nbytes"], row["error"], row["key_error"])
            for row in json.loads(out)["results"]
        }

    return run


@pytest.fixture
def arrays(qkv):
    """Values that bfloat16 and float16 both hold."""
    return {name: np.round(8 * x) / 8 for name, x in zip("qkv", qkv(12), strict=True)}


def test_the_demo_leads_with_a_models_profile(command):
    status, out, err = command("demo --json")
    assert (status, err) == (0, "")
    plain, q4_0, ours = json.loads(out)["results"]
    assert plain["nbytes"] == 30 * 3 * 2560 * 2 * 64 * 2
    assert q4_0["nbytes"] == plain["nbytes"] // 64 * 18  # 32 values take 18 bytes
    profile, new = (
        demo_profile.automatic_profile(),
        tq.Profile._made_by(lib.tq_profile_create, 1, b"{}"),
    )
    assert profile.tolerance == new.tolerance
    layers = profile.layers
    assert ours["nbytes"] == sum(tq.estimate_cache_bytes(2560, 3, 64, profile=x)[0] for x in layers)
    assert plain["error"] < 1e-3 < ours["error"] < q4_0["error"]

    rows = [line.split() for line in command("demo")[1].splitlines() if line.endswith("%")]
    assert [(row[0], row[-1]) for row in rows] == [
        (x["storage"].split()[0], f"{x['error']:.1%}") for x in (plain, q4_0, ours)
    ]


def test_the_demo_on_its_sample(measured):
    assert SAMPLE.stat().st_size < 1_000_000  # it is in every wheel
    rows = measured()
    nbytes, error, key_error = ({name: row[i] for name, row in rows.items()} for i in range(3))
    assert (nbytes["float16"], nbytes["tq3"]) == (2 * 3072 * 128, 2 * 3072 * 28)
    # The sample is float16 already, so two calls on the same numbers are compared.
    sample = np.load(SAMPLE)
    logits = sample["q"].astype(np.float32) @ sample["k"][0].T / 8
    assert error["float16"] < 2 * FLOAT_FLOOR * np.abs(logits).max()
    assert error["float16"] < error["tq8"] < error["tq4"] < error["tq3"] < error["tq2"]
    assert error["KVCache tq3"] < error["tq3"]
    assert key_error["KVCache tq3"] < key_error["tq3"]
    least, most = tq.estimate_cache_bytes(3072, 1, 64, min_tokens=0)
    assert least <= nbytes["KVCache tq3"] < most  # the guard need not leave all keys exact


def test_the_demo_prints_a_row_for_each_format(command):
    status, out, _ = command("demo --formats --backend scalar")
    assert status == 0
    assert "back end scalar" in out
    rows = {line.split()[0]: line.split() for line in out.splitlines() if line.endswith("x")}
    assert {*tq.formats(), "float16", "KVCache"} == set(rows)
    assert rows["tq3"][1:3] == ["172,032", "4.57x"]


def test_the_demo_says_which_errors_are_acceptable(command):
    rows = {
        row["storage"]: row for row in json.loads(command("demo --formats --json")[1])["results"]
    }
    assert {rows[name]["verdict"] for name in ("float16", "tq8")} == {"yes"}
    assert {rows[f"KVCache {name}"]["verdict"] for name in ("tq3", "tq4")} <= {"yes", "borderline"}
    assert rows["tq3"]["verdict"] == "no: keys"  # as whole models show: see docs/quality.md

    sample = np.load(SAMPLE)
    q, k = sample["q"][:, -demo_measures.SCORED_QUERIES :].astype(np.float64), sample["k"]
    errors = q @ (tq.dequantize(tq.quantize(k, "tq3", "unbiased")) - k.astype(np.float64))[0].T / 8
    # The same sum in another order, in float64.
    assert rows["tq3"]["logit_error"] == pytest.approx(np.sqrt(errors.var(axis=-1).mean()), 1e-9)


def test_coarse_values_are_not_acceptable_even_if_the_keys_are(command, arrays):
    np.savez("flat.npz", **arrays | {"q": arrays["q"] / 100})
    rows = {x["storage"]: x for x in json.loads(command("demo --json flat.npz")[1])["results"]}
    assert (rows["tq3"]["verdict"], rows["tq2"]["verdict"]) == ("yes", "no: values")


def bits(x, dtype, holder):
    return x.astype(dtype).view(holder)


def test_floats_saved_as_their_bits(measured, arrays):
    np.savez("plain.npz", **arrays)
    expected = measured("plain.npz")
    for dtype, holder in ("bfloat16", "i2"), ("bfloat16", "V2"), ("float16", "u2"):
        np.savez("bits.npz", **{name: bits(x, dtype, holder) for name, x in arrays.items()})
        assert measured(f"bits.npz --stored-as {dtype}") == expected
    np.savez("big.npz", **{n: bits(x, "bfloat16", "u2").astype(">u2") for n, x in arrays.items()})
    save_file({name: bits(x, "bfloat16", "i2") for name, x in arrays.items()}, "bits.safetensors")
    for file in "big.npz", "bits.safetensors":
        assert measured(f"{file} --stored-as bfloat16") == expected

    np.savez("whole.npz", k=8 * arrays["k"])
    np.savez("int16.npz", k=(8 * arrays["k"]).astype(np.int16))
    assert measured("int16.npz --stored-as integers") == measured("whole.npz")


def test_keys_stacked_on_values(measured, arrays):
    q, k, v = arrays.values()
    np.savez("plain.npz", **arrays)
    stack = np.stack([k, v])
    np.save("q.npy", q)
    np.save("kv_cache.npy", stack)
    np.save("layer.npy", stack)
    np.save("batch_first.npy", stack[None])
    np.savez("legacy.npz", **{"past_key_values.0": stack[:, None], "query": q})
    np.savez("beside.npz", kv_len=[12], **arrays)
    expected = measured("plain.npz")
    for arguments in [
        "q.npy kv_cache.npy",
        "q.npy --kv layer.npy",
        "q.npy --k kv_cache.npy --v kv_cache.npy",
        "batch_first.npy --q q.npy",
        "legacy.npz",
        "beside.npz",
    ]:
        assert measured(arguments) == expected, arguments


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("k", "K k0 keyStates past_key_values.0.key present.3.key kv_cache.k layers.0.key_cache"),
        ("v", "VALUES past_key_values.0.value past_key_values_0_value pastKeyValues.value kv.1.v"),
        ("q", "Query q_proj_out key/q"),
        ("kv", "kv KV_cache past_key_values past_key_value.0"),
        ("qkv", "qkv query_key_value"),
        (None, "arr_0 monkeys ids"),
    ],
)
def test_roles_by_name(role, names):
    assert {name: role_of(name) for name in names.split()} == dict.fromkeys(names.split(), role)


def test_every_way_to_give_the_same_arrays(measured, arrays):
    q, k, v = arrays.values()
    np.savez("plain.npz", **arrays)
    np.savez_compressed("named.npz", Query=q[None], keyStates=k[None], VALUES=v[None], ids=[1])
    np.savez("foreign.npz", q=q.astype(">f8"), k=np.asfortranarray(k), v=v.astype(np.float16))
    np.savez("token_major.npz", **{name: x.swapaxes(0, 1) for name, x in arrays.items()})
    np.savez("unnamed.npz", q, k, v)
    for name, x in zip(["q.npy", "layer3_keys.npy", "v.npy"], (q, k, v), strict=True):
        np.save(name, x)
    tensors = {f"layers.0.{name}": x.astype(ml_dtypes.bfloat16) for name, x in arrays.items()}
    save_file(tensors, "model.safetensors", metadata={"format": "pt"})
    save_file({"q": q, "past_key_values.0.key": k, "past_key_values.0.value": v}, "kv.safetensors")
    Path("download.bin").write_bytes(Path("model.safetensors").read_bytes())

    expected = measured("plain.npz")
    for arguments in [
        "named.npz",
        "foreign.npz",
        "token_major.npz --token-major",
        "v.npy q.npy layer3_keys.npy",
        "--q unnamed.npz:arr_0 --k unnamed.npz:arr_1 --v v.npy",
        "--q named.npz --k plain.npz --v model.safetensors",
        "download.bin",
        "kv.safetensors",
    ]:
        assert measured(arguments) == expected, arguments


def test_a_single_matrix_is_taken_as_keys(command, arrays):
    np.save("vectors.npy", 1e5 * arrays["k"][0])
    status, out, _ = command("demo vectors.npy")
    assert status == 0
    assert all(words in out for words in ["no values", "no queries", "12 tokens", "float32"])


def cut(name):
    Path(name).write_bytes(Path(name).read_bytes()[:-50])


def lock(name):
    """Marks the first member of a zip file as needing a password."""
    data = bytearray(Path(name).read_bytes())
    data[data.index(b"PK\1\2") + 8] |= 1
    Path(name).write_bytes(data)


BAD_FILES = {
    "password required": lambda a: (np.savez("in.npz", **a), lock("in.npz")),
    "No such file": lambda a: None,
    "is empty": lambda a: Path("in.npz").touch(),
    "is not a .npy, .npz or .safetensors file": lambda a: Path("in.npz").write_text("1,2\n3,4\n"),
    "Is a directory": lambda a: Path("in.npz").mkdir(),
    "cannot read in.npz": lambda a: (np.savez("in.npz", **a), cut("in.npz")),
    "in.npz: Error while deserializing": lambda a: (
        save_file(a, "in.npz"),
        cut("in.npz"),
    ),
    "holds no arrays": lambda a: np.savez("in.npz"),
    "allow_pickle": lambda a: np.savez("in.npz", k=np.array([{}])),
    "found no keys among arr_0, arr_1": lambda a: np.savez("in.npz", a["k"], a["v"]),
    "k0, k1 could each be k": lambda a: np.savez("in.npz", k0=a["k"], k1=a["k"]),
    "V2, which may be the bits": lambda a: np.savez("in.npz", k=a["k"].astype(ml_dtypes.bfloat16)),
    "add --stored-as bfloat16 or": lambda a: np.savez("in.npz", k=bits(a["k"], "bfloat16", "i2")),
    "uint8, which may be": lambda a: save_file({"k": bits(a["k"], "float8_e5m2", "u1")}, "in.npz"),
    "k is F8_E5M2": lambda a: save_file({"k": a["k"].astype("float8_e5m2")}, "in.npz"),
    "holds complex64": lambda a: np.savez("in.npz", k=a["k"] * 1j),
    "give it with --kv if": lambda a: np.savez("in.npz", np.stack([a["k"], a["v"]])),
    "no one leading axis of 2": lambda a: np.savez("in.npz", kv=np.ones((2, 2, 2, 12, 64))),
    "found no keys among qkv": lambda a: np.savez("in.npz", qkv=np.ones((3, 12, 64))),
    "k[0, 1] is nan": lambda a: np.savez("in.npz", k=[[1, np.nan]]),
    "k has shape (0, 64)": lambda a: np.savez("in.npz", k=np.ones((0, 64))),
    "add --token-major": lambda a: np.savez("in.npz", k=a["k"].swapaxes(0, 1)),
    "k and v differ": lambda a: np.savez("in.npz", k=a["k"], v=a["q"]),
    "multiple of k's heads": lambda a: np.savez("in.npz", q=a["q"][:3], k=a["k"]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gives_one_line(command, arrays, cause):
    BAD_FILES[cause](arrays)
    status, out, err = command("demo in.npz")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("demo --backend abacus", "scalar"),
        ("demo --threads 0", "threads"),
        ("dmeo", "demo"),
        ("info --all", "--all"),
    ],
)
def test_a_bad_option_gives_one_line(command, line, cause):
    status, out, err = command(line)
    assert status != 0
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


def test_info_says_why_a_back_end_does_not_run(command):
    report = json.loads(command("info --json")[1])
    assert [row["name"] for row in report["backends"] if row["available"]] == tq.backends()
    assert (Path(report["include"]) / "turboquant.h").is_file()
    text = command("info")[1]
    assert all(row["detail"] and row["detail"] in text for row in report["backends"])


def test_the_command_starts_without_the_extras():
    arguments = [sys.executable, "-X", "importtime", "-m", "turboquant_c", "--version"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert result.stdout == f"turboquant-c {tq.__version__}\n"
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "transformers", "matplotlib", "ml_dtypes"}
