"""Turns a user's arrays into queries, keys and values, and checks their types and shapes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .demo_roles import Found, assign_roles, role_of

SAMPLE = Path(__file__).parent / "sample" / "smollm2.npz"

Floats = NDArray[np.float32]
# What small integers, or raw bytes, may stand for.
STORED_AS = ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "integers")
_RANDOM_QUERIES = 64


class Inputs(NamedTuple):
    """Each is [heads, tokens, dim]. The queries stand at the last positions."""

    q: Floats
    k: Floats
    v: Floats
    notes: list[str]
    random_queries: bool = False


def _numbers(name: str, array: NDArray[Any], stored_as: str | None) -> NDArray[Any]:
    """numpy has no bfloat16 or float8, so they are often saved as their bits."""
    import ml_dtypes

    dtype = array.dtype
    if dtype.kind == "f" or dtype == ml_dtypes.bfloat16:
        return array
    if dtype.kind in "iu" and (dtype.itemsize > 2 or stored_as == "integers"):
        return array
    if dtype.kind not in "iuV" or dtype.itemsize > 2 or dtype.names:
        raise ValueError(f"{name} holds {dtype}, not real numbers")
    fitting = [x for x in STORED_AS[:-1] if np.dtype(x).itemsize == dtype.itemsize]
    if stored_as not in fitting:
        choices = " or ".join(fitting + ["integers"] * (dtype.kind != "V"))
        raise ValueError(
            f"{name} holds {dtype}, which may be the bits of floats: add --stored-as {choices}"
        )
    return array.astype(dtype.newbyteorder("="), copy=False).view(stored_as)


def _unstack(name: str, array: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """[2, ...], or [batch, 2, heads, tokens, dim]."""
    pairs = [axis for axis in range(2 if array.ndim == 5 else 1) if array.shape[axis:][:1] == (2,)]
    if len(pairs) != 1 or array.ndim < 3:
        raise ValueError(
            f"{name} has shape {array.shape}, in which no one leading axis of 2 parts keys from "
            "values: save them apart as k and v, or give keys alone with --k"
        )
    keys, values = np.moveaxis(array, pairs[0], 0)
    return keys, values


def _is_stacked(keys: Found, array: NDArray[Any]) -> bool:
    """Of an array that was taken for keys."""
    starts_with_pair = array.ndim > 2 and len(array) == 2
    if role_of(keys.name) == "kv" and starts_with_pair:
        return True
    if keys.by_default and array.ndim == 4 and starts_with_pair:
        raise ValueError(
            f"{keys.name} has shape {array.shape}: give it with --kv if that is keys stacked on "
            "values, or with --k if it is the keys of two sequences"
        )
    return keys.by_default and array.ndim == 5


def _as_heads(name: str, array: NDArray[Any], token_major: bool) -> Floats:
    if not 2 <= array.ndim <= 4 or not array.size:
        raise ValueError(f"{name} has shape {array.shape}, not [[batch,] heads,] tokens, dim")
    with np.errstate(over="ignore"):
        values = array.astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        at = np.argwhere(~np.isfinite(values))[0].tolist()
        raise ValueError(f"{name}{at} is {array[tuple(at)]}, which is not a finite float32")
    if token_major and values.ndim > 2:
        values = values.swapaxes(-2, -3)
    return np.ascontiguousarray(values.reshape(-1, *values.shape[-2:]))


def _check_shapes(q: Floats, k: Floats, v: Floats, token_major: bool) -> None:
    hint = "drop --token-major" if token_major else "add --token-major"
    shapes = f"as [heads, tokens, dim], q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if k.shape[:2] != v.shape[:2]:
        raise ValueError(f"k and v differ in heads or tokens: {shapes}")
    if k.shape[0] > k.shape[1]:
        raise ValueError(f"more heads than tokens: {shapes}; if those are swapped, {hint}")
    if q.shape[2] != k.shape[2]:
        raise ValueError(f"q and k differ in dim: {shapes}")
    if q.shape[0] % k.shape[0] or q.shape[1] > k.shape[1]:
        raise ValueError(f"q needs a multiple of k's heads, and at most its tokens: {shapes}")


def load_inputs(
    files: Sequence[Path],
    choices: Mapping[str, str | None],
    token_major: bool = False,
    stored_as: str | None = None,
) -> Inputs:
    found, notes = assign_roles(files, choices), []
    named = {role: (x.name, _numbers(x.name, x.load(), stored_as)) for role, x in found.items()}
    if "k" in named and _is_stacked(found["k"], named["k"][1]):
        named["kv"] = named.pop("k")
    if "kv" in named:
        name, stack = named.pop("kv")
        keys, values = _unstack(name, stack)
        named["k"] = f"{name}'s keys", keys
        if named.get("v", (name,))[0] == name:
            named["v"] = f"{name}'s values", values
        notes.append(f"Read {name} as keys stacked on values.")
    arrays = {role: _as_heads(name, array, token_major) for role, (name, array) in named.items()}
    k = arrays["k"]
    if "v" not in arrays:
        hint = " If the second of the two heads is the values, use --kv." if len(k) == 2 else ""
        notes.append(f"Found no values, so the keys stand in for them.{hint}")
    if "q" not in arrays:
        notes.append("Found no queries, so they are drawn from N(0, 1).")
        shape = k.shape[0], min(k.shape[1], _RANDOM_QUERIES), k.shape[2]
        arrays["q"] = np.random.default_rng(0).standard_normal(shape, np.float32)
    inputs = Inputs(arrays["q"], k, arrays.get("v", k), notes, "q" not in found)
    _check_shapes(*inputs[:3], token_major)
    return inputs


def load_sample() -> Inputs:
    note = (
        "One KV head of SmolLM2-135M-Instruct, as it recalls a passage from early in its context."
    )
    return load_inputs([SAMPLE], {})._replace(notes=[note])
