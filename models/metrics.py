"""How good predicted probabilities are. A figure that the data cannot support is NaN, or None in a report."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from math import isfinite, nan
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike
from scipy.special import chdtrc

from .calibration import logistic_fit, logit
from .inputs import Floats

Metric = Callable[[ArrayLike, ArrayLike], float]
"""Of labels and probabilities."""

HL_GROUPS = 10


class Estimate(Struct):
    """With its 95% interval. What the data cannot support is NaN, which is null in JSON."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


class HosmerLemeshow(NamedTuple):
    statistic: float
    p: float


class Group(NamedTuple):
    size: int
    events: float
    expected: float


class AtThreshold(NamedTuple):
    accuracy: float
    sensitivity: float
    specificity: float
    ss1: float
    """The harmonic mean of sensitivity and specificity."""
    ppv: float


def _floats(values: ArrayLike) -> Floats:
    return np.asarray(values, np.float64)


def _ratio(part: float | Floats, whole: float) -> float:
    return float(part / whole) if whole else nan


def curve(labels: ArrayLike, scores: ArrayLike) -> tuple[Floats, Floats, Floats]:
    """Each distinct score from the highest down, with the true and false positives at or above it."""
    levels, level = np.unique(-_floats(scores), return_inverse=True)
    events = np.bincount(level, _floats(labels), len(levels))
    return -levels, events.cumsum(), (np.bincount(level, minlength=len(levels)) - events).cumsum()


def auroc(labels: ArrayLike, scores: ArrayLike) -> float:
    _, true, false = curve(labels, scores)
    area = np.diff(false, prepend=0) @ (true - np.diff(true, prepend=0) / 2)
    return _ratio(area, true[-1] * false[-1]) if len(true) else nan


def auprc(labels: ArrayLike, scores: ArrayLike) -> float:
    """Average precision: no interpolation, which would flatter a rare outcome."""
    _, true, false = curve(labels, scores)
    return _ratio(np.diff(true, prepend=0) @ (true / (true + false)), true[-1]) if len(true) else nan


def brier(labels: ArrayLike, probabilities: ArrayLike) -> float:
    errors = _floats(probabilities) - _floats(labels)
    return _ratio(errors @ errors, len(errors))


def log_losses(labels: Floats, log_odds: Floats) -> Floats:
    """One for each row."""
    return np.logaddexp(0, log_odds) - labels * log_odds


def risk_groups(labels: ArrayLike, probabilities: ArrayLike, groups: int = HL_GROUPS) -> list[Group]:
    """Cut at the quantiles of risk. Equal risks stay together, so the order of rows cannot matter."""
    risks = _floats(probabilities)
    if not len(risks):
        return []
    group = np.quantile(risks, np.arange(1, groups) / groups).searchsorted(risks)
    sums = (np.bincount(group, weights).tolist() for weights in (None, _floats(labels), risks))
    return [Group(*row) for row in zip(*sums, strict=True) if row[0]]


def hosmer_lemeshow(labels: ArrayLike, probabilities: ArrayLike) -> HosmerLemeshow:
    """C over ten groups, with two fewer degrees of freedom than groups, as NL-SRC reports it."""
    groups = risk_groups(labels, probabilities)
    if len(groups) < 3:
        return HosmerLemeshow(nan, nan)
    size, events, expected = np.array(groups).T
    statistic = float(((events - expected) ** 2 / np.maximum(expected * (1 - expected / size), 1e-12)).sum())
    return HosmerLemeshow(statistic, float(chdtrc(len(groups) - 2, statistic)))


def calibration_slope(labels: ArrayLike, probabilities: ArrayLike) -> float:
    """1 is right; less says that the risks are too extreme."""
    outcomes, log_odds = _floats(labels), logit(probabilities)
    if len(np.unique(outcomes)) < 2 or np.ptp(log_odds) == 0:
        return nan
    return float(logistic_fit(np.array([log_odds, np.ones(len(log_odds))]).T, outcomes)[0])


def observed_to_expected(labels: ArrayLike, probabilities: ArrayLike) -> float:
    return _ratio(_floats(labels).sum(), _floats(probabilities).sum())


def at_threshold(labels: ArrayLike, probabilities: ArrayLike, threshold: ArrayLike) -> AtThreshold:
    """A probability that reaches the threshold (one for all, or one each) is a positive."""
    had, called = _floats(labels) > 0, _floats(probabilities) >= _floats(threshold)
    sensitivity = _ratio((had & called).sum(), had.sum())
    specificity = _ratio((~had & ~called).sum(), (~had).sum())
    ss1 = 2 * sensitivity * specificity / ((sensitivity + specificity) or 1)
    accuracy, ppv = _ratio((had == called).sum(), len(had)), _ratio((had & called).sum(), called.sum())
    return AtThreshold(accuracy, sensitivity, specificity, ss1, ppv)


def best_threshold(labels: ArrayLike, probabilities: ArrayLike) -> float:
    """The threshold with the highest SS1. Give it held-out training predictions, never test ones."""
    levels, true, false = curve(labels, probabilities)
    sensitivity, specificity = true / max(true[-1], 1), 1 - false / max(false[-1], 1)
    best = levels[np.argmax(sensitivity * specificity / np.maximum(sensitivity + specificity, 1e-12))]
    return min(max(float(f"{best:.4g}"), 1e-6), 0.999)


def figures(
    labels: ArrayLike, probabilities: ArrayLike, threshold: ArrayLike | None = None
) -> dict[str, float | None]:
    """Every figure under its public name, fit for JSON."""
    hl = hosmer_lemeshow(labels, probabilities)
    found = {
        "auroc": auroc(labels, probabilities),
        "auprc": auprc(labels, probabilities),
        "brier": brier(labels, probabilities),
        "hl": hl.statistic,
        "hl_p": hl.p,
        "calibration_slope": calibration_slope(labels, probabilities),
        "observed_to_expected": observed_to_expected(labels, probabilities),
    }
    if threshold is not None:
        found |= at_threshold(labels, probabilities, threshold)._asdict()
    counts = {"operations": np.size(labels), "events": int(np.count_nonzero(labels))}
    return {**counts, **{name: value if isfinite(value) else None for name, value in found.items()}}


def bootstrap(
    statistic: Callable[[np.ndarray], ArrayLike],
    patients: Sequence[Hashable],
    *,
    draws: int = 500,
    seed: int = 0,
) -> Floats:
    """The 95% interval, [2, ...], of `statistic(rows)`. A patient is drawn with all their operations.

    For a paired comparison, let the statistic be the difference between two models on those rows.
    """
    codes: dict[Hashable, int] = {}
    patient = np.array([codes.setdefault(name, len(codes)) for name in patients], np.intp)
    random, rows = np.random.default_rng(seed), np.arange(len(patient))
    times = (
        np.bincount(random.integers(len(codes) or 1, size=len(codes)), None, len(codes)) for _ in range(draws)
    )
    values = np.ma.masked_invalid([statistic(rows.repeat(count[patient])) for count in times])
    # A draw without events has no AUROC: it is left out.
    columns = (column.compressed() for column in values.reshape(draws, -1).T)
    bounds = [np.quantile(column, [0.025, 0.975]) if len(column) else [nan, nan] for column in columns]
    return np.array(bounds).T.reshape(2, *values.shape[1:])


def estimate_table(
    statistic: Callable[[np.ndarray], ArrayLike], patients: Sequence[Hashable], draws: int
) -> list[list[Estimate]]:
    """Of a statistic that gives a row of figures for each model, all on the same draws."""
    values = np.asarray(statistic(np.arange(len(patients))), np.float64)
    table = np.stack([values, *bootstrap(statistic, patients, draws=draws)], axis=-1).tolist()
    return [[Estimate(*cell) for cell in row] for row in table]


def intervals(
    labels: ArrayLike,
    probabilities: ArrayLike,
    patients: Sequence[Hashable],
    metrics: Mapping[str, Metric] | None = None,
    *,
    draws: int = 500,
) -> dict[str, tuple[float, float]]:
    """95% intervals by patient, for AUROC, AUPRC and Brier score unless told. Undefined ones are absent."""
    chosen = metrics or {"auroc": auroc, "auprc": auprc, "brier": brier}
    outcomes, risks = _floats(labels), _floats(probabilities)
    low, high = bootstrap(
        lambda rows: [metric(outcomes[rows], risks[rows]) for metric in chosen.values()],
        patients,
        draws=draws,
    ).tolist()
    return {name: (a, b) for name, a, b in zip(chosen, low, high, strict=True) if isfinite(a)}
