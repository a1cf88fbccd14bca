"""What stands at each position of a cache or of a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

PADDING = -1
EMBEDDING = -2  # in place of the token, where a position arrived as an embedding
UNKNOWN = -(1 << 40)  # in place of a position id that the model chose, or a file lacks


@dataclass(frozen=True)
class History:
    """Three integers for each sequence and column, which together decide the keys made there.

    They are the token; a mark for whatever else went into it, such as the digest of an image, or
    else 0; and the position id. Padding has the token PADDING, and zeros.
    """

    fields: Integers  # [3, batch, columns]

    @classmethod
    def of(cls, tokens: Integers, marks: Integers, positions: Integers) -> "History":
        real = tokens != PADDING
        return cls(np.stack([tokens, marks * real, positions * real]))

    @classmethod
    def empty(cls, batch: int = 0) -> "History":
        return cls(np.empty((3, batch, 0), np.int64))

    @classmethod
    def spread(cls, rows: Sequence[Integers], real: Flags) -> "History":
        """Lays the start of each `unpadded` row over the real columns of a batch."""
        fields = np.zeros((3, *real.shape), np.int64)
        fields[0] = PADDING
        for index, (row, columns) in enumerate(zip(rows, real, strict=True)):
            fields[:, index, columns] = row[:, : columns.sum()]
        return cls(fields)

    @property
    def tokens(self) -> Integers:
        return self.fields[0]  # type: ignore[no-any-return]

    @property
    def marks(self) -> Integers:
        return self.fields[1]  # type: ignore[no-any-return]

    @property
    def positions(self) -> Integers:
        return self.fields[2]  # type: ignore[no-any-return]

    @property
    def real(self) -> Flags:
        return self.tokens != PADDING  # type: ignore[no-any-return]

    @property
    def batch(self) -> int:
        return int(self.fields.shape[1])

    @property
    def length(self) -> int:
        return int(self.fields.shape[2])

    @property
    def horizon(self) -> int:
        """One more than the greatest position id."""
        return int(self.positions.max(initial=-1)) + 1

    @property
    def text_start(self) -> int:
        """The column from which tokens and position ids are all that it takes to read it again."""
        others = np.flatnonzero(((self.marks != 0) | (self.positions == UNKNOWN)).any(axis=0))
        return int(others[-1]) + 1 if len(others) else 0

    def unpadded(self, row: int) -> Integers:
        return self.fields[:, row, self.tokens[row] != PADDING]

    def rows(self, indices: Sequence[int]) -> "History":
        return History(self.fields[:, list(indices)])

    def first(self, length: int) -> "History":
        return History(self.fields[:, :, :length])

    def followed_by(self, new: "History") -> "History":
        return History(np.concatenate([self.fields, new.fields], axis=2))

    def last_real(self) -> tuple[Integers, Integers]:
        """The column and the position id of each row's last token, or -1 if it has none."""
        if not self.length:
            return np.full(self.batch, -1), np.full(self.batch, -1)
        real, rows = self.real, np.arange(self.batch)
        columns = self.length - 1 - real[:, ::-1].argmax(axis=1)
        found = real[rows, columns]
        return np.where(found, columns, -1), np.where(found, self.positions[rows, columns], -1)

    def first_equals(self) -> list[int]:
        """For each row, the first one that is equal to it."""
        seen: dict[bytes, int] = {}
        return [seen.setdefault(self.fields[:, row].tobytes(), row) for row in range(self.batch)]
