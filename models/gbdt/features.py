"""One operation at one moment as one row of numbers. What is missing stays missing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..inputs import Factor, Floats, Inputs, InputSpec

SUMMARIES = ("last", "recent", "mean", "min", "max", "sd", "first", "trend", "count")
"""Of a channel's bins so far. `recent` halves a bin's weight every `HALF_LIFE` bins; `trend` is per bin."""
HALF_LIFE = 6

_OF_TOTALS = ("last", "trend")
_UNKNOWN_COMORBIDITY = 0.5


class FeatureColumn(NamedTuple):
    name: str
    source: str
    """The fact or channel that it comes from."""
    monotone: int = 0


class Features:
    def __init__(self, spec: InputSpec) -> None:
        self.spec = spec
        numbers = {factor.fact for factor in spec.factors if not factor.cuts}
        self.columns = [
            FeatureColumn(f.name + (" (grade)" if f.cuts and f.fact in numbers else ""), f.fact, direction(f))
            for f in spec.factors
        ]
        self._comorbidities = [i for i, f in enumerate(spec.factors) if f.fact.startswith("has:")]
        self._kept = []
        for place, channel in enumerate(spec.channels):
            for summary in _OF_TOTALS if channel.startswith(("dose:", "fluid:")) else SUMMARIES:
                if summary != "last" or channel not in numbers:
                    self.columns.append(FeatureColumn(f"{channel} ({summary})", channel))
                    self._kept.append(SUMMARIES.index(summary) * len(spec.channels) + place)

    def matrix(self, batch: Sequence[Inputs]) -> Floats:
        """[inputs, columns]"""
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
    """Risk never falls when ASA class rises or a comorbidity is added, whatever a configuration says."""
    ordered = factor.equals is None and (factor.fact == "asa" or factor.fact.startswith("has:"))
    return 1 if ordered else factor.monotone


def summaries(bins: Floats) -> Floats:
    """[SUMMARIES, channels] of [bins, channels]."""
    seen = bins == bins
    values, present = np.where(seen, bins, 0), seen.astype(np.float64)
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
    first, last = bins[seen.argmax(axis=0), channel], bins[-1 - seen[::-1].argmax(axis=0), channel]
    rows = [last, recent, mean, np.fmin.reduce(bins), np.fmax.reduce(bins), spread, first, trend, count]
    # Rounding keeps the last bits of a sum, which differ between processors, from choosing a branch.
    return np.array(rows).round(6)
