"""A cohort's operations as padded batches of whole sequences, each prefix with the facts known by then."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..cohort import Case, Cohort, Indices
from ..inputs import Floats, InputSpec
from .features import Scale, flagged, running_factors, sequence_features, whole_channels
from .member import Scales

PADDING = 4
"""A batch's length is a multiple of this, because torch compiles its kernels anew for each shape."""


class Stretch(NamedTuple):
    """Prefixes of one case between which no static factor changed, so that one pass serves them all."""

    case: int
    first: int
    end: int


class SequenceBatch(NamedTuple):
    bins: Tensor  # [B, T, X]
    static: Tensor  # [B, S]
    scored: Tensor  # [B, T]  the prefixes within each stretch


def _raw(case: Case, spec: InputSpec) -> tuple[Floats, Floats, Floats]:
    """Channels, static factors and running factors, each with a row for every bin."""
    bins, running = whole_channels(case.last.bins, spec), np.array(running_factors(spec), bool)
    factors = np.vstack([case.statics[: len(bins) - 1], case.last.static])
    return bins, factors[:, ~running], factors[:, running]


def fit_scales(cohort: Cohort) -> Scales:
    bins, static, running = zip(*(_raw(case, cohort.spec) for case in cohort.cases), strict=True)
    return Scales(*(Scale.fit(np.vstack(rows)) for rows in (bins, [rows[-1] for rows in static], running)))


class Sequences:
    def __init__(self, cohort: Cohort, scales: Scales) -> None:
        bins, static, running = zip(*(_raw(case, cohort.spec) for case in cohort.cases), strict=True)
        self.labels, self.patients = cohort.labels, np.array(cohort.patients)
        self.lengths = np.array([len(rows) for rows in bins])
        self.starts = self.lengths.cumsum() - self.lengths
        """Where each case begins in an array with a row for every prefix."""
        self.lasts = self.starts + self.lengths - 1
        self.running = np.vstack(running)
        self._bins, self._static = scales.channels(np.vstack(bins)), scales.static(np.vstack(static))
        self.stretches = [list(_stretches(case, rows)) for case, rows in enumerate(static)]

    def rows(self, stretches: Sequence[Stretch]) -> Indices:
        """[B, T]: each prefix's row. Padding repeats the last."""
        cases, _, ends = np.array(stretches).T
        prefixes = np.arange(-(-ends.max() // PADDING) * PADDING)
        return np.asarray(self.starts[cases, None] + np.minimum(prefixes, ends[:, None] - 1))

    def scaled(self, stretches: Sequence[Stretch]) -> tuple[Floats, Floats]:
        """Bins [B, T, channels] and static factors [B, factors], with their gaps."""
        rows = self.rows(stretches)
        return self._bins[rows], self._static[rows[:, -1]]


def batch_of(stretches: Sequence[Stretch], bins: Floats, static: Floats) -> SequenceBatch:
    _, first, end = np.array(stretches).T[..., None]
    prefixes = np.arange(bins.shape[1])
    parts = sequence_features(bins), flagged(static), (first <= prefixes) & (prefixes < end)
    return SequenceBatch(*map(torch.from_numpy, parts))


def _stretches(case: int, static: Floats) -> Iterator[Stretch]:
    same = np.isclose(static[1:], static[:-1], 0, 0, equal_nan=True).all(axis=1)
    cuts = [0, *(np.flatnonzero(~same) + 1).tolist(), len(static)]
    return map(Stretch, [case] * len(cuts), cuts, cuts[1:])
