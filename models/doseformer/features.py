"""From facts and bins, with their gaps, to the numbers that the network reads."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ..inputs import Floats, InputSpec

TRACE = 4
"""A channel's trace is its last value, its recent average, how often it was measured and how lately."""
KNOT_SCORES = np.linspace(-2.75, 2.75, 23)
FRESHNESS_KEPT = 0.7
RECENT_GAIN = 0.15

_TOTALS = ("dose:", "fluid:")
_RUNNING = ("elapsed_min", "phase", "lab:", *_TOTALS)


class Widths(NamedTuple):
    """How many numbers the network reads of each kind. The last three are its X, S and R."""

    channels: int
    """The spec's channels, and the amounts that `with_amounts` adds."""
    dynamic: int
    static: int
    running: int


def widths(spec: InputSpec) -> Widths:
    """The widths for these inputs, as `bin_features` and `flagged` lay them out."""
    channels = len(spec.channels) + len(_totals(spec))
    running = sum(running_factors(spec))
    static = len(spec.factors) - running
    return Widths(channels, 5 * channels + 1, 2 * static, 2 * running)


def running_factors(spec: InputSpec) -> list[bool]:
    """For each factor, whether it moves during an operation.

    Those that do join at the head: at the LSTM's start, each change would restart it.
    """
    return [factor.fact.startswith(_RUNNING) for factor in spec.factors]


def with_amounts(bins: Floats, previous: Floats, spec: InputSpec) -> Floats:
    """The bins with a second channel for each dose or fluid total: the amount, if any, since `previous`."""
    totals = _totals(spec)
    amounts = bins[:, totals] - np.nan_to_num(previous[:, totals])
    return np.hstack([bins, np.where(amounts > 0, amounts, np.nan)])


def whole_channels(bins: Floats, spec: InputSpec) -> Floats:
    """One operation's bins with their amounts."""
    bins = at_least_one(bins, spec)
    return with_amounts(bins, np.vstack([np.zeros_like(bins[:1]), bins[:-1]]), spec)


def _totals(spec: InputSpec) -> list[int]:
    """The columns of the channels that are running totals."""
    return [column for column, name in enumerate(spec.channels) if name.startswith(_TOTALS)]


class Scale(NamedTuple):
    """Each column's values to normal scores, through its training quantiles. No unit or outlier matters."""

    values: Floats
    """[columns, knots], NaN for a column that training never saw."""
    scores: Floats

    @classmethod
    def fit(cls, rows: Floats) -> "Scale":
        """Learn each column's quantiles from training rows, passing over the gaps."""
        values, scores = np.full((2, rows.shape[1], len(KNOT_SCORES)), np.nan)
        for index, column in enumerate(rows.T):
            seen = np.sort(column[~np.isnan(column)])
            if not len(seen):
                continue
            normal = ndtri((np.arange(len(seen)) + 0.5) / len(seen))
            knots = seen[normal.searchsorted(KNOT_SCORES).clip(max=len(seen) - 1)]
            values[index] = knots
            # Equal values share their mean score.
            first = seen.searchsorted(knots)
            after = seen.searchsorted(knots, "right")
            sums = np.concatenate([[0], normal.cumsum()])
            scores[index] = (sums[after] - sums[first]) / (after - first)
        return cls(values, scores)

    def __call__(self, rows: Floats) -> Floats:
        """The normal scores of [..., columns]. A column that training never saw becomes NaN."""
        scaled = np.empty(rows.shape)
        for index, (values, scores) in enumerate(zip(self.values, self.scores, strict=True)):
            scaled[..., index] = np.interp(rows[..., index], values, scores)
        scaled[..., np.isnan(self.values[:, 0])] = np.nan
        return scaled


def flagged(scaled: Floats) -> Floats:
    """Zero the gaps and add a flag for each factor: [..., n] -> [..., 2n].

    So a missing factor is never taken for an average one.
    """
    missing = np.isnan(scaled)
    return np.concatenate([np.where(missing, 0, scaled), missing], -1)


def advance(trace: Floats, scaled: Floats) -> Floats:
    """The traces [TRACE, ..., channels] after one more bin [..., channels]. They start at zero."""
    last, recent, count, freshness = trace
    measured = ~np.isnan(scaled)
    last = np.where(measured, scaled, last)
    recent = np.where(count > 0, recent + RECENT_GAIN * (last - recent), last)
    return np.stack([last, recent, count + measured, np.maximum(freshness * FRESHNESS_KEPT, measured)])


def bin_features(trace: Floats, bins_seen: Floats) -> Floats:
    """A bin's features from its traces: five for each channel, and the time.

    A count of zero is the channel's mask.
    """
    last, recent, count, freshness = trace
    extremeness = recent * recent / 2 - 0.3  # too low is often as bad as too high
    time = np.log(bins_seen)[..., None] - 2
    return np.concatenate([last, recent, extremeness, np.log1p(count) / 3, freshness - 0.5, time], -1)


def sequence_features(scaled: Floats) -> Floats:
    """Every bin's features at once: [operations, bins, channels] -> [operations, bins, features]."""
    operations, length, channels = scaled.shape
    traces = np.zeros((TRACE, length + 1, operations, channels), scaled.dtype)
    for t in range(length):
        traces[:, t + 1] = advance(traces[:, t], scaled[:, t])
    bins_seen = np.arange(1, length + 1, dtype=scaled.dtype)[:, None].repeat(operations, 1)
    return bin_features(traces[:, 1:], bins_seen).swapaxes(0, 1)


def at_least_one(bins: Floats, spec: InputSpec) -> Floats:
    """The bins, or one empty bin if there are none yet: an operation is scored as if its first were empty."""
    return bins if len(bins) else np.full((1, len(spec.channels)), np.nan)
