"""What `eval` scores: one long prompt, and each task's ways to continue it.

A prompt is the first half of some prose, with the facts spread over it; then the lines of `pairs`
and of `chains`; then the rest of the prose. Only the tasks that are asked for take a part.
"""

import itertools
import random
from collections.abc import Collection
from dataclasses import dataclass

from . import quizzes
from .quizzes import Continuation, Encoder, Quiz

TASKS = ("text", "recall", "facts", "pairs", "chains")
# For each task, the most KL divergence from the uncompressed model that is safe.
KL_LIMITS = dict.fromkeys(TASKS, 0.05) | {"text": 0.02}
MIN_CONTEXT = 64
CHUNK = 512  # tokens of a prompt that are read at a time, as by `hf.enable`
_LISTINGS = {"pairs": quizzes.pairs, "chains": quizzes.chains}
_PASSAGES = 8
_PASSAGE_TOKENS = 32
_QUESTIONS_PER_TOKEN = 48 / 16384  # of each listing


@dataclass(frozen=True)
class Sample:
    """`text` is what follows in the prose, and leans on recent tokens, which a hot window keeps
    exact. `recall` repeats passages of its first half, which only the old keys can predict.
    """

    context: int  # the prompt and any one continuation have at most so many tokens
    prompt: list[int]
    tasks: dict[str, list[Continuation]]  # without those that there was no room for


def scored_tokens(context: int) -> int:
    return _PASSAGES * min(_PASSAGE_TOKENS, context // (4 * _PASSAGES))


def prose_tokens(start: list[int], context: int, tasks: Collection[str]) -> int:
    """How much of the text a sample takes."""
    return context - len(start) - sum(_listing_sizes(start, context, tasks).values())


def cut_samples(
    tokens: list[int],
    start: list[int],
    context: int,
    tasks: Collection[str],
    encode: Encoder,
) -> list[Sample]:
    """As many samples as `tokens` has prose for, each opening with `start`."""
    length = prose_tokens(start, context, tasks)
    return [
        _sample(tokens[at : at + length], start, context, tasks, encode, seed=at)
        for at in range(0, len(tokens) - length + 1, length)
    ]


def _listing_sizes(start: list[int], context: int, tasks: Collection[str]) -> dict[str, int]:
    """Listings share half of the prompt, or all of it if no task needs prose."""
    listed = [task for task in _LISTINGS if task in tasks]
    shares = len(listed) * (2 if set(tasks) - set(listed) else 1)
    return {task: (context - scored_tokens(context) - len(start)) // shares for task in listed}


def _sample(
    prose: list[int],
    start: list[int],
    context: int,
    tasks: Collection[str],
    encode: Encoder,
    seed: int,
) -> Sample:
    room, generator = scored_tokens(context), random.Random(seed)
    before, text = start + prose[:-room], prose[-room:]
    half = max(len(before) // 2, len(start))
    early, late = before[:half], before[half:]
    found: dict[str, list[Continuation]] = {}
    if "facts" in tasks:
        quiz = quizzes.facts(half // 2, room, encode, random.Random(seed))
        early, found["facts"] = _planted(early, quiz), quiz.continuations
    listed: list[int] = []
    for task, size in _listing_sizes(start, context, tasks).items():
        count = max(round(context * _QUESTIONS_PER_TOKEN), 1)
        quiz = _LISTINGS[task](size, room, count, encode, random.Random(f"{task} {seed}"))
        listed += itertools.chain(*quiz.statements)
        found[task] = quiz.continuations
    for task, tokens in (("recall", _passages(early, room, generator)), ("text", text)):
        if task in tasks:
            found[task] = [Continuation(tokens, list(range(len(tokens))))]
    return Sample(context, early + listed + late, {task: x for task, x in found.items() if x})


def _passages(prose: list[int], room: int, generator: random.Random) -> list[int]:
    stride = len(prose) // _PASSAGES
    length = min(room // _PASSAGES, stride)
    ends = [stride * (index + 1) for index in range(_PASSAGES)]
    generator.shuffle(ends)  # so that each passage has to be found afresh
    return [token for end in ends for token in prose[end - length : end]]


def _planted(prose: list[int], quiz: Quiz) -> list[int]:
    """As long as `prose`, whose first token stays first. It gives up the end."""
    facts = quiz.statements
    stride = (len(prose) - sum(map(len, facts))) // max(len(facts), 1)
    planted: list[int] = []
    for index, fact in enumerate(facts):
        planted += prose[index * stride : (index + 1) * stride] + fact
    return (planted + prose[len(facts) * stride :])[: len(prose)]
