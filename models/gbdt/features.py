"""One operation at one moment as one row of numbers. What is missing stays missing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..inputs import Factor, Floats, Inputs, InputSpec

SUMMARIES = ("last", "recent", "mean", "min", "max", "sd", "first", "trend", "count")
"""The summaries of a channel's bins so far.

`recent` halves a bin's weight every `HALF_LIFE` bins, and `trend` is the change for each bin.
"""
HALF_LIFE = 6

_OF_TOTALS = ("last", "trend")
_UNKNOWN_COMORBIDITY = 0.5


class FeatureColumn(NamedTuple):
    """One column that the trees can split on, under the name that a reader sees."""

    name: str
    source: str
    """The fact or channel that it comes from."""
    monotone: int = 0


class Features:
    """The columns for a bundle's inputs: one for each factor, and then the summaries of each channel."""

    def __init__(self, spec: InputSpec) -> None:
        self.spec = spec
        self.columns: list[FeatureColumn] = []
        self._comorbidities: list[int] = []
        self._kept: list[int] = []
        """The place of each summary column in the flattened result of `summaries`."""
        ungraded = {factor.fact for factor in spec.factors if not factor.cuts}
        for place, factor in enumerate(spec.factors):
            suffix = " (grade)" if factor.cuts and factor.fact in ungraded else ""
            self.columns.append(FeatureColumn(factor.name + suffix, factor.fact, direction(factor)))
            if factor.fact.startswith("has:"):
                self._comorbidities.append(place)
        for place, channel in enumerate(spec.channels):
            wanted = _OF_TOTALS if channel.startswith(("dose:", "fluid:")) else SUMMARIES
            for summary in wanted:
                repeats_a_factor = summary == "last" and channel in ungraded
                if not repeats_a_factor:
                    self.columns.append(FeatureColumn(f"{channel} ({summary})", channel))
                    self._kept.append(SUMMARIES.index(summary) * len(spec.channels) + place)

    def matrix(self, batch: Sequence[Inputs]) -> Floats:
        """The batch as rows for the trees, [inputs, columns]."""
        factors = len(self.spec.factors)
        rows = np.full((len(batch), len(self.columns)), np.nan)
        rows[:, :factors] = [inputs.static for inputs in batch]
        # A tree may send a missing value down either branch. An unknown comorbidity is put between absent
        # and present instead, so that charting one can never lower the risk.
        rows[:, self._comorbidities] = np.nan_to_num(rows[:, self._comorbidities], nan=_UNKNOWN_COMORBIDITY)
        if self._kept:
            kept = np.array(self._kept)
            for row, inputs in zip(rows, batch, strict=True):
                if len(inputs.bins):
                    row[factors:] = summaries(inputs.bins).take(kept)
        return rows


def direction(factor: Factor) -> int:
    """A factor's monotone constraint: 1 if risk must not fall as it rises, -1 if it must not rise, or 0.

    Risk never falls when ASA class rises or a comorbidity is added, whatever a configuration says.
    """
    ordered = factor.equals is None and (factor.fact == "asa" or factor.fact.startswith("has:"))
    return 1 if ordered else factor.monotone


def summaries(bins: Floats) -> Floats:
    """Summarise each channel over its measured bins: [bins, channels] -> [SUMMARIES, channels]."""
    seen = bins == bins  # not NaN
    values = np.where(seen, bins, 0)
    present = seen.astype(np.float64)
    age = np.arange(len(bins) - 1, -1, -1.0)
    weights = np.array([np.ones(len(bins)), 0.5 ** (age / HALF_LIFE), age, age * age])
    count, recency, ages, squared_ages = weights @ present
    total, recent, aged, _ = weights @ values
    channel = np.arange(bins.shape[1])
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = total / count
        spread = np.sqrt((((values - mean) * present) ** 2).sum(axis=0) / (count - 1))
        trend = (ages * total - count * aged) / (count * squared_ages - ages * ages)
        recent = recent / recency
    spread[count < 2] = trend[count < 2] = np.nan
    first = bins[seen.argmax(axis=0), channel]
    last = bins[-1 - seen[::-1].argmax(axis=0), channel]
    rows = [last, recent, mean, np.fmin.reduce(bins), np.fmax.reduce(bins), spread, first, trend, count]
    # Rounding keeps the last bits of a sum, which differ between processors, from choosing a branch.
    return np.array(rows).round(6)
