"""How inputs and scores were spread in a bundle's training cohort, and how far other data has moved."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import chi2_contingency

from ..models.inputs import Floats, Inputs, InputSpec

FILE = "spread.v1.json"
SCORE = "score"
"""The name under which the scores' own spread is kept."""
LARGE_PSI = 0.25
FALSE_ALARM = 0.01
"""The chance that any of a bundle's inputs is called drifted when none is."""

_LEAST_SHARE = 0.001  # keeps an empty band's logarithm finite


class Spread(msgspec.Struct, frozen=True):
    """Deciles and a mean only, so that it shows nothing of any one patient."""

    cuts: list[float]
    shares: list[float]
    """Of values up to each cut, then above the last, then missing."""
    mean: float | None

    @classmethod
    def of(cls, values: ArrayLike, cuts: list[float] | None = None) -> "Spread":
        every = np.asarray(values, np.float64)
        known = every[~np.isnan(every)]
        if cuts is None:
            tenths = np.arange(1, 10) / 10
            cuts = np.unique(np.quantile(known, tenths, method="lower")).tolist() if len(known) else []
        counts = np.bincount(np.searchsorted(cuts, known), minlength=len(cuts) + 1).tolist()
        shares = [round(count / max(len(every), 1), 5) for count in (*counts, len(every) - len(known))]
        return cls(cuts, shares, float(f"{known.mean():.4g}") if len(known) else None)


class Drift(msgspec.Struct, frozen=True):
    name: str
    psi: float
    """The population stability index, with missing as a band of its own."""
    large: bool
    """It reaches `LARGE_PSI`, and by more than so few operations would reach it by chance."""
    training_mean: float | None
    mean: float | None
    training_missing: float
    missing: float


def input_names(spec: InputSpec) -> list[str]:
    return [*(factor.name for factor in spec.factors), *(f"mean {name}" for name in spec.channels)]


def input_values(inputs: Inputs) -> Floats:
    """In the order of `input_names`: each factor, then each channel's mean over the bins."""
    present = ~np.isnan(inputs.bins)
    with np.errstate(invalid="ignore"):
        means = np.where(present, inputs.bins, 0).sum(axis=0) / present.sum(axis=0)
    return np.concatenate([inputs.static, means])


def spread_files(spec: InputSpec, lasts: Sequence[Inputs], scores: ArrayLike) -> dict[str, bytes]:
    """For a bundle's files: from each training operation's last inputs under `spec`, and held-out scores."""
    columns = np.array([input_values(inputs) for inputs in lasts]).T
    spreads = {name: Spread.of(column) for name, column in zip(input_names(spec), columns, strict=True)}
    return {FILE: msgspec.json.encode(spreads | {SCORE: Spread.of(scores)})}


def drift(files: Mapping[str, bytes], columns: Mapping[str, Floats], trained: int) -> list[Drift]:
    """The largest first, against `trained` operations. Empty if the bundle keeps no record of those."""
    spreads = msgspec.json.decode(files.get(FILE, b"{}"), type=dict[str, Spread])
    found = []
    for name, values in columns.items():
        if then := spreads.get(name):
            now = Spread.of(values, then.cuts)
            old, new = np.maximum([then.shares, now.shares], _LEAST_SHARE)
            psi = float((new - old) @ np.log(new / old))
            counts = np.array([then.shares, now.shares]) * [[trained], [len(values)]]
            large = psi >= LARGE_PSI and _p_of_one_spread(counts) < FALSE_ALARM / len(columns)
            found.append(Drift(name, psi, large, then.mean, now.mean, then.shares[-1], now.shares[-1]))
    return sorted(found, key=lambda row: -row.psi)


def _p_of_one_spread(counts: Floats) -> float:
    """A G-test on [cohorts, bands], which a single operation in a rare band does not sway."""
    return float(chi2_contingency(counts[:, counts.any(axis=0)], lambda_="log-likelihood").pvalue)
