"""What a server's life costs the plug-in's cache: restores, context shifts and a unified cache.

Each figure is the mean KL divergence from an f16 cache that is treated alike.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import llama_cpp
import numpy as np
from sessions import Logits, Session, divergences
from tables import table

CONTEXT, SCORED, KEPT, MANY = 1024, 256, 4, 20
STEP = 64  # tokens; a longer batch would see more of the cache exact


def scored(session: Session, runs: dict[int, list[int]]) -> Logits:
    starts = range(0, SCORED, STEP)
    steps = ({seq: run[at : at + STEP] for seq, run in runs.items()} for at in starts)
    return np.concatenate([session.decode_together(step, len(runs) * STEP) for step in steps])


def restored(times: int, tokens: list[int], start: Callable[..., Session]) -> Logits:
    session = start(n_ctx=2 * CONTEXT + SCORED)
    session.decode(tokens[: 2 * CONTEXT])
    for _ in range(times):
        state = session.save()
        session.clear()
        session.restore(state)
    return scored(session, {0: tokens[2 * CONTEXT :]})


def shifted(times: int, tokens: list[int], start: Callable[..., Session]) -> Logits:
    """However many shifts there are, the same tokens are left."""
    session = start(n_ctx=CONTEXT)
    first = (MANY - times) * SCORED
    session.decode(tokens[:KEPT] + tokens[first + KEPT : first + CONTEXT])
    for at in range(first + CONTEXT, CONTEXT + (MANY - 1) * SCORED, SCORED):
        session.shift(KEPT, SCORED)
        session.decode(tokens[at : at + SCORED])
    session.shift(KEPT, SCORED)
    return scored(session, {0: tokens[CONTEXT + (MANY - 1) * SCORED :]})


def side_by_side(unified: bool, tokens: list[int], start: Callable[..., Session]) -> Logits:
    session = start(sequences=2, n_ctx=2 * (CONTEXT + SCORED), kv_unified=unified)
    texts = tokens, tokens[4 * CONTEXT :]
    session.decode_together({seq: text[:CONTEXT] for seq, text in enumerate(texts)})
    return scored(session, {seq: text[CONTEXT:] for seq, text in enumerate(texts)})


CASES = {
    "one save and restore": partial(restored, 1),
    f"{MANY} saves and restores": partial(restored, MANY),
    "one context shift": partial(shifted, 1),
    f"{MANY} context shifts": partial(shifted, MANY),
    "two conversations at once, in separate streams": partial(side_by_side, False),
    "the same in a unified cache": partial(side_by_side, True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("profile", type=Path, help="its profile")
    parser.add_argument("text", type=Path, help="English text of 50 kB or more")
    arguments = parser.parse_args()
    llama_cpp._logger.set_verbose(False)
    tokens = Session(arguments.model).tokenize(arguments.text.read_bytes()[:100_000])
    if len(tokens) < CONTEXT + MANY * SCORED:
        parser.error(f"{arguments.text} has fewer than {CONTEXT + MANY * SCORED} tokens")
    stock, ours = (partial(Session, arguments.model, each) for each in (None, arguments.profile))
    rows = [
        [name, f"{divergences(case(tokens, stock), case(tokens, ours)).mean():.4f}"]
        for name, case in CASES.items()
    ]
    print(table(["after", "mean KL"], rows))


if __name__ == "__main__":
    main()
