"""What the tests of the plug-in in llama-cpp-python's libraries share."""

import llama_cpp
import numpy as np
from random_models import LAYERS, random_tokens

TOKENS, OTHERS = random_tokens(1000), random_tokens(1000, seed=1)
# tq8 errs by this much of a row, and attention averages rows. Keys err as much again, but a part
# of them stays exact.
CLOSE = 0.006
# The older ggml's flash kernel sums a short batch in float16, and errs more than that itself. Its
# other way is slower.
ACCURATE = {"flash_attn_type": int(llama_cpp.__version__ != "0.3.36")}


def distance(logits, expected):
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


def rows_in(state, count):
    """A view of the default model's saved state: [keys or values, layer, cell, head, channel]."""
    header = 6  # halves before each tensor: its type, and the size of a row
    tensors = np.frombuffer(memoryview(state)[-4 * LAYERS * (header + count * 128) :], np.float16)
    return tensors.reshape(2, LAYERS, -1)[..., header:].reshape(2, LAYERS, count, 2, 64)


def sealed_tokens(session, exact, count, seq=0):
    """By the first layer's values, which depend on no attention and on no position."""
    ours, theirs = (rows_in(x.save(seq), count)[1, 0].astype(float) for x in (session, exact))
    error, length = (np.linalg.norm(x, axis=(1, 2)) for x in (ours - theirs, theirs))
    return np.flatnonzero(error > 0.01 * length).tolist()
