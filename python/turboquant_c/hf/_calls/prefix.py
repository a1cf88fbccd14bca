"""What a cache has in common with a prompt, and keeping just that."""

import numpy as np

from .._model.adapters import differs_by_row
from .._model.traits import Traits
from .._state.contents import Contents
from .._state.history import PADDING, UNKNOWN, Flags, History, Integers
from .call import Call


def keep_prefix(contents: Contents, call: Call, unread: int, horizon: int | None = None) -> int:
    """Leaves the first columns of a call's prompt in the cache, and returns how many.

    At least `unread` are left out. Sequences are compared without their padding, and each is taken
    from the one in the cache that agrees with it longest. A cut into sealed pages goes further
    back, so that the tokens before it are exact again once they have been read.

    `generate` gives the prompt's `horizon`. Its position ids are then compared too, and a prompt
    that comes with no media is taken to mean those in the cache.
    """
    held = contents.history
    if not held.length:
        contents.clear()
        return 0
    prompt, _ = call.following(History.empty(call.batch), trusted=True)
    trusts_media = horizon is not None and not call.media_columns
    unchecked = call.placeholders & trusts_media
    # Without their images, multimodal position ids cannot be known.
    numbered = horizon is not None and not (contents.traits.spatial and trusts_media)
    rows = [held.unpadded(row) for row in range(held.batch)]
    sources, counts = _best_matches(rows, prompt, unchecked, numbered=numbered)

    chosen, most = [rows[source] for source in sources], call.length - unread
    common = History.spread(chosen, prompt.real[:, : _first_new_column(prompt, counts, most)])
    cuts = contents.was_cut or common.real.sum() < sum(row.shape[1] for row in chosen)
    # Without a cut, the cache may be on its way forward from an earlier one.
    start = contents.resume_column(common.real if cuts else prompt.real[:, :most], sources)
    # Media that only the cache has cannot be read again.
    borrowed = np.flatnonzero((unchecked[:, : common.length] & (common.marks != 0)).any(axis=0))
    if len(borrowed):
        start = max(start, int(borrowed[-1]) + 1)
        if not contents.can_keep(common.first(start), sources):
            start = common.length
    kept = common.first(_readable_from(call, min(start, common.length), contents.traits))
    if not (kept.real.any() and _can_keep(contents, kept, sources, horizon or prompt.horizon)):
        kept = kept.first(0)
    if unchecked.any():
        for row, (source, count) in enumerate(zip(sources, counts, strict=True)):
            _check_media_kept(rows[source][:, :count], prompt, unchecked, row, kept.length)

    if kept.length:
        contents.reorder(sources)
        contents.keep(kept)
        contents.was_cut = False
    else:
        contents.clear()
    return kept.length


def shares_a_start(held: History, tokens: Integers) -> bool:
    """Whether any row of `tokens` begins as the first sequence in a cache does."""
    if not held.length or not held.real[0].any():
        return False
    starts = tokens[np.arange(len(tokens)), (tokens != PADDING).argmax(axis=1)]
    return bool((starts == held.unpadded(0)[0, 0]).any())


def _best_matches(
    rows: list[Integers], prompt: History, unchecked: Flags, *, numbered: bool
) -> tuple[list[int], list[int]]:
    """For each sequence of the prompt: which of `rows` agrees longest, and in how many tokens."""
    sources, counts, real = [], [], prompt.real
    for row in range(prompt.batch):
        wanted, any_mark = prompt.unpadded(row), unchecked[row, real[row]]
        agreeing = [_agreeing(held, wanted, any_mark, numbered=numbered) for held in rows]
        own = row * len(rows) // prompt.batch
        sources.append(own if agreeing[own] == max(agreeing) else int(np.argmax(agreeing)))
        counts.append(max(agreeing))
    return sources, counts


def _agreeing(held: Integers, wanted: Integers, any_mark: Flags, *, numbered: bool) -> int:
    count = min(held.shape[1], wanted.shape[1])
    tokens, marks, positions = held[:, :count] == wanted[:, :count]
    agrees = tokens & (marks | any_mark[:count]) & (positions | (not numbered))
    return count if agrees.all() else int(agrees.argmin())


def _first_new_column(prompt: History, counts: list[int], most: int) -> int:
    new = (prompt.real.cumsum(axis=1) > np.array(counts)[:, None]).any(axis=0)
    return max(0, min(most, int(new.argmax()) if new.any() else most))


def _readable_from(call: Call, start: int, traits: Traits) -> int:
    """The last column, up to `start`, at which the model can take up a call."""
    if call.media_columns.start < start < call.media_columns.stop:
        start = call.media_columns.start  # a model takes all of a call's media at once
    return 0 if traits.scans_from_zero and start < call.length - 1 else start


def _can_keep(contents: Contents, kept: History, sources: list[int], horizon: int) -> bool:
    traits = contents.traits
    if contents.damaged or not traits.rope_limits.same_keys(contents.horizon, horizon):
        return False
    if traits.spatial and (kept.positions == UNKNOWN).any():
        return False
    # A recurrent state cannot go back, and has seen the padding.
    if contents.linear_layers and not np.array_equal(contents.history.real[sources], kept.real):
        return False
    if not contents.can_keep(kept, sources) or differs_by_row(contents.model):
        return False
    return contents.model_change() is None


def _check_media_kept(
    agreed: Integers, prompt: History, unchecked: Flags, row: int, start: int
) -> None:
    """A prompt that leans on the cache's media must not have their placeholders read as text."""
    real, count = prompt.real[row], agreed.shape[1]
    kept, tokens = int(real[:start].sum()), prompt.tokens[row, real]
    from_media = (agreed[1] != 0) & unchecked[row, real][:count]
    cut_short = 0 < count < len(tokens) and from_media[-1] and tokens[count] == tokens[count - 1]
    if cut_short or from_media[kept:].any():
        raise ValueError(
            "the cache has to read this prompt's images or other media again: give them to generate"
        )
