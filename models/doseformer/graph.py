"""The patient graph's nodes in every version, and the search for an operation's nearest.

Version N holds the training cohort and the nodes at offsets from N - MAX_GRAPH_NODES up to N. Directions are
rounded to integers small enough for float32 to multiply and add exactly, so a search gives the same answer
in any batch, on any processor and whatever later nodes are held.
"""

from collections.abc import Collection, Sequence
from hashlib import blake2b
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cohort import Indices
from ..model import MAX_GRAPH_NODES

EXACT = 4_096
"""A version with up to so many nodes is searched whole."""
REACH = 1_536
"""In a larger one, a search compares this many, from the cells nearest to the operation."""
CELLS = 256
EMBEDDING = np.dtype("<f2")
NONE = -1
"""The row of a neighbour that the graph is too small to supply."""

Integers = NDArray[np.int64]

_LENGTH = 2_048  # every sum of products stays below 2**24
_ROW_BITS = 24  # a sort key has a row in its low bits, and a cell or a closeness above them
_ROW_MASK = (1 << _ROW_BITS) - 1
_USUALLY_ENOUGH = 10  # cells
_BARRED = -(2**62)  # the key of a node that may not be a neighbour
_COHORT = -1  # the offset of a training node


def _owners(patients: Sequence[str], salt: bytes) -> Integers:
    """Each patient's salted hash, as one integer."""
    digests = (blake2b(patient.encode(), digest_size=8, salt=salt).digest() for patient in patients)
    return np.frombuffer(b"".join(digests), "<i8")


def _directions(embeddings: NDArray[Any]) -> NDArray[np.float32]:
    """The embeddings scaled to the length `_LENGTH`, and rounded to whole numbers."""
    exact = embeddings.astype(np.float64)
    lengths = np.sqrt((exact * exact).sum(-1, keepdims=True)).clip(1e-12)
    return np.asarray((exact / lengths * _LENGTH).round(), np.float32)


class Graph:
    """One member's nodes, in arrays with a row for each: the cohort first, then the others by offset.

    A node's owner stands for its patient. Its cell is the nearest of up to `CELLS` centres, which are taken
    from the cohort.
    """

    def __init__(
        self, embeddings: NDArray[Any], owners: Integers, outcomes: NDArray[Any], salt: bytes
    ) -> None:
        self.cohort_size = len(embeddings)
        self.salt = salt
        stride = ceil(len(embeddings) / CELLS)
        self._centres = _directions(embeddings[::stride])
        self._size = 0
        self.embeddings = np.empty((0, embeddings.shape[1]), EMBEDDING)
        self._directions = np.empty(self.embeddings.shape, np.float32)
        self.owners = np.empty(0, np.int64)
        self.offsets = np.empty(0, np.int64)
        self._cells = np.empty(0, np.int64)
        self._squares = np.empty(0, np.float32)
        self.outcomes = np.empty(0, np.int8)
        """1 or -1, and 0 if unknown."""
        self._by_cell: Integers | None = None
        """Every row's key from `_cell_keys`. It is built when a search first needs it."""
        self.add(np.full(len(embeddings), _COHORT), embeddings, owners)
        self.outcomes[: len(outcomes)] = outcomes

    @classmethod
    def of_cohort(cls, embeddings: NDArray[Any], patients: Sequence[str], labels: NDArray[Any]) -> "Graph":
        """The graph of a training cohort, whose outcomes are all known."""
        # As with the roster, a salt that nobody can guess keeps two bundles' patients from being matched.
        salt = blake2b("\0".join(patients).encode(), digest_size=16).digest()
        return cls(embeddings.astype(EMBEDDING), _owners(patients, salt), 2 * labels - 1, salt)

    def owners_of(self, patients: Sequence[str]) -> Integers:
        """Patients as numbers, to keep each out of their own neighbours."""
        return _owners(patients, self.salt)

    def add(self, offsets: Integers, embeddings: NDArray[Any], owners: Integers) -> None:
        """Append nodes whose outcomes are unknown. `offsets` ascend, and follow every offset held."""
        first = self._size
        end = first + len(offsets)
        if end > len(self.offsets):
            self._keep(np.arange(first), room=end + first // 2)
        self._size = end
        new = slice(first, end)
        self.offsets[new] = offsets
        self.embeddings[new] = embeddings
        self.owners[new] = owners
        self._directions[new] = _directions(self.embeddings[new])
        self._squares[new] = (self._directions[new] ** 2).sum(1)
        self._cells[new] = (self._directions[new] @ self._centres.T).argmax(1)
        if self._by_cell is not None:
            keys = self._cell_keys(first)
            self._by_cell = np.insert(self._by_cell, self._by_cell.searchsorted(keys), keys)

    def remove(self, offsets: Collection[int]) -> None:
        """Take the nodes at these offsets out of every version. The rows after them move up."""
        kept = np.flatnonzero(~np.isin(self.offsets[: self._size], list(offsets)))
        self._keep(kept, room=len(self.offsets))
        self._size = len(kept)
        self._by_cell = None

    def nearest(self, embeddings: NDArray[Any], owners: Integers, versions: Integers, count: int) -> Indices:
        """The rows of each operation's nearest nodes, [operations, count]: nearest first, then NONE.

        Each looks only at its own version of the graph, and never at its own patient.
        """
        directions = _directions(embeddings)
        oldest = (versions - MAX_GRAPH_NODES).clip(0)
        spans = self.offsets[: self._size].searchsorted([oldest, versions]).T  # [operations, 2]  first, end
        found = np.full((len(embeddings), count), NONE)
        small = spans[:, 1] <= EXACT
        for at in range(0, small.sum(), 64):  # a block's keys stay in the processor's cache
            block = np.flatnonzero(small)[at : at + 64]
            first, end = spans[block].T
            rows = np.arange(end.max())
            barred = self.owners[: len(rows)] == owners[block, None]
            later = rows[self.cohort_size :]
            barred[:, self.cohort_size :] |= (later < first[:, None]) | (later >= end[:, None])
            products = directions[block] @ self._directions[: len(rows)].T
            best = _best(products, self._squares[: len(rows)], rows, barred, count)
            found[block, : best.shape[1]] = best
        for index in np.flatnonzero(~small):
            rows = self._within_reach(directions[index], *spans[index])
            products = self._directions.take(rows, 0) @ directions[index]
            barred = self.owners.take(rows) == owners[index]
            best = _best(products[None], self._squares.take(rows), rows, barred[None], count)
            found[index, : best.shape[1]] = best
        return found

    def _within_reach(self, direction: NDArray[np.float32], first: int, end: int) -> Indices:
        """The rows that a search compares: the version's, from the nearest cell outwards.

        Within a cell, the latest are taken first.
        """
        if self._by_cell is None:
            self._by_cell = self._cell_keys(0)
        size = self.cohort_size + end - first
        reach = size if size <= EXACT else REACH
        cells = np.argsort(self._centres @ -direction, kind="stable")[:, None] << _ROW_BITS
        for searched in (cells[:_USUALLY_ENOUGH], cells):
            # Each cell has two runs of `_by_cell`: its nodes within the version, and its part of the cohort.
            bounds = self._by_cell.searchsorted(searched | np.array([first, end, 0, self.cohort_size]))
            starts, stops = bounds.reshape(-1, 2).T
            taken = np.minimum((stops - starts).cumsum(), reach)
            if taken[-1] == reach:
                break
        counts = taken - np.concatenate([[0], taken[:-1]])
        places = (stops - taken).repeat(counts) + np.arange(reach)
        return np.asarray(self._by_cell.take(places) & _ROW_MASK)

    def _cell_keys(self, first: int) -> Integers:
        """The sorted keys of the rows from `first` on, which order them by cell and then by row."""
        return np.sort(self._cells[first : self._size] << _ROW_BITS | np.arange(first, self._size))

    def _keep(self, rows: Indices, room: int) -> None:
        """Move these rows, and no others, to the front of new arrays that have `room` rows."""
        for name in ("embeddings", "owners", "offsets", "outcomes", "_directions", "_squares", "_cells"):
            old = getattr(self, name)
            new = np.zeros((room, *old.shape[1:]), old.dtype)
            new[: len(rows)] = old[rows]
            setattr(self, name, new)


def _best(
    products: NDArray[np.float32],
    squares: NDArray[np.float32],
    rows: Indices,
    barred: NDArray[np.bool_],
    count: int,
) -> Indices:
    """The rows of the `count` nearest nodes that are not barred, nearest first. It overwrites `products`.

    It ranks by distance, which rounding disturbs far less than it does a cosine near 1. A tie goes to the
    later row.
    """
    products += products - squares
    keys = products.astype(np.int64)
    keys <<= _ROW_BITS
    keys |= rows
    keys[barred] = _BARRED
    if len(rows) > count:
        keys.partition(-count, axis=1)
    best = np.sort(keys[:, -count:])[:, ::-1]
    return np.where(best == _BARRED, NONE, best & _ROW_MASK)
