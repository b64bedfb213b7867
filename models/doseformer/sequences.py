"""A cohort's operations as padded batches of whole sequences, each prefix with the facts known by then."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil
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
    """The network's inputs for a batch of stretches, padded to one length."""

    bins: Tensor  # [B, T, X]
    static: Tensor  # [B, S]
    scored: Tensor  # [B, T]  the prefixes within each stretch


def _unscaled(case: Case, spec: InputSpec) -> tuple[Floats, Floats, Floats]:
    """A case's channels, static factors and running factors, each with a row for every bin."""
    bins = whole_channels(case.last.bins, spec)
    running = np.array(running_factors(spec), bool)
    factors = np.vstack([case.statics[: len(bins) - 1], case.last.static])
    return bins, factors[:, ~running], factors[:, running]


def fit_scales(cohort: Cohort) -> Scales:
    """Fit the scales to a cohort. Static factors count once for each case, as they were at its end."""
    bins, static, running = zip(*(_unscaled(case, cohort.spec) for case in cohort.cases), strict=True)
    return Scales(
        channels=Scale.fit(np.vstack(bins)),
        static=Scale.fit(np.vstack([rows[-1] for rows in static])),
        running=Scale.fit(np.vstack(running)),
    )


class Sequences:
    """A cohort's operations end to end, in arrays with a row for every prefix, to cut batches from."""

    def __init__(self, cohort: Cohort, scales: Scales) -> None:
        bins, static, running = zip(*(_unscaled(case, cohort.spec) for case in cohort.cases), strict=True)
        self.labels = cohort.labels
        self.patients = np.array(cohort.patients)
        self.lengths = np.array([len(rows) for rows in bins])
        self.starts = self.lengths.cumsum() - self.lengths
        """Where each case begins in an array with a row for every prefix."""
        self.lasts = self.starts + self.lengths - 1
        self.running = np.vstack(running)
        self._bins = scales.channels(np.vstack(bins))
        self._static = scales.static(np.vstack(static))
        self.stretches = [_stretches(case, rows) for case, rows in enumerate(static)]

    def rows(self, stretches: Sequence[Stretch]) -> Indices:
        """The row of each prefix up to each stretch's end, [B, T]. Padding repeats the last."""
        cases, _, ends = np.array(stretches).T
        prefixes = np.arange(ceil(ends.max() / PADDING) * PADDING)
        return np.asarray(self.starts[cases, None] + np.minimum(prefixes, ends[:, None] - 1))

    def scaled(self, stretches: Sequence[Stretch]) -> tuple[Floats, Floats]:
        """Bins [B, T, channels] and static factors [B, factors], with their gaps."""
        rows = self.rows(stretches)
        return self._bins[rows], self._static[rows[:, -1]]


def batch_of(stretches: Sequence[Stretch], bins: Floats, static: Floats) -> SequenceBatch:
    """Turn the stretches' scaled bins and static factors into the network's tensors."""
    _, first, end = np.array(stretches).T[..., None]
    prefixes = np.arange(bins.shape[1])
    return SequenceBatch(
        bins=torch.from_numpy(sequence_features(bins)),
        static=torch.from_numpy(flagged(static)),
        scored=torch.from_numpy((first <= prefixes) & (prefixes < end)),
    )


def _stretches(case: int, static: Floats) -> list[Stretch]:
    """Cut a case's prefixes wherever a static factor changes."""
    same = np.isclose(static[1:], static[:-1], rtol=0, atol=0, equal_nan=True).all(axis=1)
    changes = (np.flatnonzero(~same) + 1).tolist()
    return [Stretch(case, first, end) for first, end in pairwise([0, *changes, len(static)])]
