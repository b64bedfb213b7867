"""From facts and bins, with their gaps, to the numbers that the network reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ..inputs import Floats, InputSpec

TRACE = 4
"""A channel's trace is its last value, its mean, how often it was measured and how fresh it is."""
KNOT_SCORES = np.linspace(-2.75, 2.75, 23)
FRESHNESS_KEPT = 0.7

_RUNNING = ("elapsed_min", "phase", "dose:", "fluid:", "lab:")


def running_factors(spec: InputSpec) -> list[bool]:
    """Factors that move during an operation join at the head: at the LSTM's start, each would restart it."""
    return [factor.fact.startswith(_RUNNING) for factor in spec.factors]


class Scale(NamedTuple):
    """Each column's values to normal scores, through its training quantiles. No unit or outlier matters."""

    values: Floats
    """[columns, knots], NaN for a column that training never saw."""
    scores: Floats

    @classmethod
    def fit(cls, rows: Floats) -> "Scale":
        values, scores = np.full((2, rows.shape[1], len(KNOT_SCORES)), np.nan)
        for index, column in enumerate(rows.T):
            if len(seen := np.sort(column[~np.isnan(column)])):
                normal = ndtri((np.arange(len(seen)) + 0.5) / len(seen))
                values[index] = knots = seen[normal.searchsorted(KNOT_SCORES).clip(max=len(seen) - 1)]
                # Equal values share their mean score.
                first, after = seen.searchsorted(knots), seen.searchsorted(knots, "right")
                sums = np.concatenate([[0], normal.cumsum()])
                scores[index] = (sums[after] - sums[first]) / (after - first)
        return cls(values, scores)

    def __call__(self, rows: Floats) -> Floats:
        scaled = np.empty(rows.shape)
        for index, (values, scores) in enumerate(zip(self.values, self.scores, strict=True)):
            scaled[..., index] = np.interp(rows[..., index], values, scores)
        return scaled


def flagged(scaled: Floats) -> Floats:
    """[..., n] -> [..., 2n]: a missing factor has a flag of its own, so it is never taken for an average one."""
    missing = np.isnan(scaled)
    return np.concatenate([np.where(missing, 0, scaled), missing], -1)


def advance(trace: Floats, scaled: Floats) -> Floats:
    """The traces [TRACE, ..., channels] after one more bin [..., channels]. They start at zero."""
    last, mean, count, freshness = trace
    measured = ~np.isnan(scaled)
    last, count = np.where(measured, scaled, last), count + measured
    mean = mean + measured * (last - mean) / np.maximum(count, 1)
    return np.stack([last, mean, count, np.maximum(freshness * FRESHNESS_KEPT, measured)])


def bin_features(trace: Sequence[Floats] | Floats, bins_seen: Floats) -> Floats:
    """[..., TRACE * channels + 1]. A count of zero is the channel's mask."""
    last, mean, count, freshness = trace
    return np.concatenate([last, mean, np.log1p(count) / 3, freshness, np.log(bins_seen)[..., None] - 2], -1)


def sequence_features(scaled: Floats) -> Floats:
    """[operations, bins, channels] -> [operations, bins, features]"""
    operations, length, channels = scaled.shape
    traces = np.zeros((TRACE, length + 1, operations, channels), scaled.dtype)
    for t in range(length):
        traces[:, t + 1] = advance(traces[:, t], scaled[:, t])
    bins_seen = np.arange(1, length + 1, dtype=scaled.dtype)[:, None].repeat(operations, 1)
    return bin_features(traces[:, 1:], bins_seen).swapaxes(0, 1)


def at_least_one(bins: Floats, spec: InputSpec) -> Floats:
    """Before its first bin, an operation is scored as if that bin were empty."""
    return bins if len(bins) else np.full((1, len(spec.channels)), np.nan)
