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
    """The distribution of one input, or of the scores.

    It holds deciles and a mean only, so that it shows nothing of any one patient.
    """

    cuts: list[float]
    shares: list[float]
    """Of values up to each cut, then above the last, then missing."""
    mean: float | None

    @classmethod
    def of(cls, values: ArrayLike, cuts: list[float] | None = None) -> "Spread":
        """The spread of `values` over the bands that `cuts` mark, or else over their own deciles."""
        every = np.asarray(values, np.float64)
        known = every[~np.isnan(every)]
        if cuts is None:
            tenths = np.arange(1, 10) / 10
            cuts = np.unique(np.quantile(known, tenths, method="lower")).tolist() if len(known) else []
        counts = np.bincount(np.searchsorted(cuts, known), minlength=len(cuts) + 1).tolist()
        shares = [round(count / max(len(every), 1), 5) for count in (*counts, len(every) - len(known))]
        return cls(cuts, shares, float(f"{known.mean():.4g}") if len(known) else None)


class Drift(msgspec.Struct, frozen=True):
    """How far one input, or the score, has moved from the training cohort."""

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
    """The names under which spreads are kept: each factor, then each channel's mean."""
    return [*(factor.name for factor in spec.factors), *(f"mean {name}" for name in spec.channels)]


def input_values(inputs: Inputs) -> Floats:
    """One operation's values for `input_names`: each factor, then each channel's mean over the bins."""
    present = ~np.isnan(inputs.bins)
    with np.errstate(invalid="ignore"):
        means = np.where(present, inputs.bins, 0).sum(axis=0) / present.sum(axis=0)
    return np.concatenate([inputs.static, means])


def spread_files(spec: InputSpec, lasts: Sequence[Inputs], scores: ArrayLike) -> dict[str, bytes]:
    """The file in which a bundle keeps its training cohort's spreads.

    `lasts` are each training operation's last inputs under `spec`, and `scores` are the held-out scores.
    """
    columns = np.array([input_values(inputs) for inputs in lasts]).T
    spreads = {name: Spread.of(column) for name, column in zip(input_names(spec), columns, strict=True)}
    return {FILE: msgspec.json.encode(spreads | {SCORE: Spread.of(scores)})}


def drift(files: Mapping[str, bytes], columns: Mapping[str, Floats], trained: int) -> list[Drift]:
    """How far each column has moved from the `trained` operations of a bundle, the largest first.

    It is empty if the bundle's `files` keep no record of those operations.
    """
    spreads = msgspec.json.decode(files.get(FILE, b"{}"), type=dict[str, Spread])
    found = []
    for name, values in columns.items():
        training = spreads.get(name)
        if not training:
            continue
        current = Spread.of(values, training.cuts)
        old, new = np.maximum([training.shares, current.shares], _LEAST_SHARE)
        psi = float((new - old) @ np.log(new / old))
        counts = np.array([training.shares, current.shares]) * [[trained], [len(values)]]
        large = psi >= LARGE_PSI and _p_of_one_spread(counts) < FALSE_ALARM / len(columns)
        found.append(
            Drift(
                name=name,
                psi=psi,
                large=large,
                training_mean=training.mean,
                mean=current.mean,
                training_missing=training.shares[-1],
                missing=current.shares[-1],
            )
        )
    return sorted(found, key=lambda row: -row.psi)


def _p_of_one_spread(counts: Floats) -> float:
    """The p-value for both cohorts having the same spread, from `counts` as [cohorts, bands].

    It is a G-test, which a single operation in a rare band does not sway.
    """
    return float(chi2_contingency(counts[:, counts.any(axis=0)], lambda_="log-likelihood").pvalue)
