"""What tells one model from another, and the warning about a profile that does not fit."""

import json
import warnings

import ml_dtypes
import numpy as np
import pytest

import turboquant_c as tq
from turboquant_c._profiles.limit import LimitWatch

RNG = np.random.default_rng(0)
LAYERS = 0.02 * RNG.standard_normal((40, 4, 16, 24), np.float32)  # more layers than groups
LAYERS[0, 0, 0, 0] = -1e-12  # which float16 makes -0
NORMS = 1 + 0.1 * RNG.standard_normal((80, 24), np.float32)
CONFIG = {"rope_theta": 1e4, "rope_scaling": None, "query_pre_attn_scalar": 16}


def identity(layers=LAYERS, norms=NORMS, config=CONFIG, tokens=range(9), engine="one"):
    found = tq.ModelIdentity.of("ours", layers, norms={engine: norms}, config=config)
    return found.with_tokens(tokens)


def scaled(array, *index):
    twin = array.copy()
    twin[index] *= 1.25
    return twin


def profile_of(model):
    return tq.Profiler(1, model).profile()


def test_the_digest_counts_sign_bits():
    counts = np.signbit(LAYERS).sum(axis=(1, 2, 3))
    assert identity().weights == tq.ModelIdentity.digest(counts)
    assert identity(LAYERS.astype(np.int8)).weights == identity([[]]).weights == ""


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "same",
    [
        {"layers": LAYERS.astype(np.float16), "norms": NORMS.astype(np.float16)},
        {"layers": LAYERS.astype(ml_dtypes.bfloat16), "norms": NORMS.astype(ml_dtypes.bfloat16)},
        {"layers": [[np.concatenate(layer).T] for layer in LAYERS[::-1]]},
        {"norms": NORMS - 1, "engine": "another"},
        {"config": {"rope_parameters": {"rope_type": "default", "rope_theta": 10000}}},
        {"config": {}},
    ],
    ids=["float16", "bfloat16", "fused", "engine", "newer config", "no config"],
)
def test_a_profile_serves_its_model_in_another_form(same):
    profile_of(identity()).check(identity(**same))


@pytest.mark.parametrize(
    "other, reason",
    [
        ({"layers": scaled(LAYERS, 31, 1)}, "differ in scale"),
        ({"norms": scaled(NORMS, 7)}, "differ in scale"),
        ({"config": {"rope_parameters": {"rope_theta": 5e5}}}, "rope_theta was 10000, not 500000"),
        ({"config": {"rope_scaling": {"type": "yarn", "factor": 4}}}, "RoPE factor was 1, not 4"),
        ({"config": {"query_pre_attn_scalar": 4}}, "query_pre_attn_scalar was 16, not 4"),
        ({"tokens": range(1, 10)}, "another tokenizer"),
    ],
    ids=["matrix", "norm", "theta", "yarn", "scale", "tokenizer"],
)
def test_all_that_shaped_a_profile_is_checked(other, reason):
    with pytest.raises(ValueError, match=reason):
        profile_of(identity()).check(identity(**other))


@pytest.mark.filterwarnings("error")
def test_an_identity_of_release_0_1_accepts_its_own_model_alone():
    fields = {"name": "m", "weights": identity().weights, "adapters": "", "fingerprint": "f"}
    old = profile_of(tq.ModelIdentity(**fields))
    assert json.dumps(fields).encode() in old.to_bytes()
    old.check(identity())
    with pytest.raises(ValueError, match="weights differ"):
        old.check(identity(-LAYERS))


def test_the_longest_identity_fits_in_a_file():
    rope = {"rope_theta": 1e6 / 3, "partial_rotary_factor": 1 / 3, "type": "yarn", "factor": 1 / 3}
    config = CONFIG | {"rope_parameters": {"full_attention": rope, "sliding_attention": rope}}
    digests = {"adapters": "a" * 64, "fingerprint": "f" * 64}
    model = tq.ModelIdentity.of("🦙" * 999, LAYERS, norms={"e": NORMS}, config=config, **digests)
    assert profile_of(model.with_tokens([1])).model == model.with_tokens([1])


@pytest.mark.parametrize("growth, count", [(1, 0), (8, 1)])
def test_keys_that_have_outgrown_their_profile_get_one_warning(growth, count):
    q, k = RNG.standard_normal((2, 2, 2048, 32), np.float32)
    profiler, watch = tq.Profiler(1, "m"), LimitWatch()
    profiler.measure(0, q, k)
    cache = tq.KVCache(2, 32, profile=profiler.profile().layers[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            cache.append(growth * k, k)
            watch.look(len(cache), [cache])
    assert ["beyond the limit" in str(each.message) for each in caught] == [True] * count
