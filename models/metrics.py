"""How good predicted probabilities are. A figure that the data cannot support is NaN, or None in a report."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from math import isfinite, nan
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike
from scipy.special import chdtrc

from .calibration import logistic_fit, logit
from .inputs import Floats

Metric = Callable[[ArrayLike, ArrayLike], float]
"""A function from labels and probabilities to one figure."""

HL_GROUPS = 10


class Estimate(Struct):
    """A figure with its 95% interval. What the data cannot support is NaN, which is null in JSON."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


class HosmerLemeshow(NamedTuple):
    """The result of the Hosmer-Lemeshow test. A small `p` says that the risks are miscalibrated."""

    statistic: float
    p: float


class Group(NamedTuple):
    """Operations of similar risk: how many had the outcome, and how many their risks add up to."""

    size: int
    events: float
    expected: float


class AtThreshold(NamedTuple):
    """How well a threshold tells the operations with the outcome from those without it."""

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
    negated_levels, level_of_row = np.unique(-_floats(scores), return_inverse=True)
    events = np.bincount(level_of_row, _floats(labels), len(negated_levels))
    non_events = np.bincount(level_of_row, minlength=len(negated_levels)) - events
    return -negated_levels, events.cumsum(), non_events.cumsum()


def auroc(labels: ArrayLike, scores: ArrayLike) -> float:
    """The area under the ROC curve: the chance that an event outscores a non-event. A tie counts half."""
    _, true, false = curve(labels, scores)
    area = np.diff(false, prepend=0) @ (true - np.diff(true, prepend=0) / 2)
    return _ratio(area, true[-1] * false[-1]) if len(true) else nan


def auprc(labels: ArrayLike, scores: ArrayLike) -> float:
    """The area under the precision-recall curve, as average precision.

    There is no interpolation, which would flatter a rare outcome.
    """
    _, true, false = curve(labels, scores)
    return _ratio(np.diff(true, prepend=0) @ (true / (true + false)), true[-1]) if len(true) else nan


def brier(labels: ArrayLike, probabilities: ArrayLike) -> float:
    """The Brier score: the mean squared error of the probabilities."""
    errors = _floats(probabilities) - _floats(labels)
    return _ratio(errors @ errors, len(errors))


def log_losses(labels: Floats, log_odds: Floats) -> Floats:
    """The cross-entropy of each row, from its log-odds."""
    return np.logaddexp(0, log_odds) - labels * log_odds


def risk_groups(labels: ArrayLike, probabilities: ArrayLike, groups: int = HL_GROUPS) -> list[Group]:
    """Group the rows by the quantiles of risk, lowest first, and leave out any empty group.

    Equal risks stay together, so the order of rows cannot matter.
    """
    risks = _floats(probabilities)
    if not len(risks):
        return []
    group_of_row = np.quantile(risks, np.arange(1, groups) / groups).searchsorted(risks)
    sizes = np.bincount(group_of_row).tolist()
    events = np.bincount(group_of_row, _floats(labels)).tolist()
    expected = np.bincount(group_of_row, risks).tolist()
    return [group for group in map(Group, sizes, events, expected) if group.size]


def hosmer_lemeshow(labels: ArrayLike, probabilities: ArrayLike) -> HosmerLemeshow:
    """Test the calibration with Hosmer and Lemeshow's C statistic, over ten groups of risk.

    It has two fewer degrees of freedom than groups, as NL-SRC reports it.
    """
    groups = risk_groups(labels, probabilities)
    if len(groups) < 3:
        return HosmerLemeshow(nan, nan)
    size, events, expected = np.array(groups).T
    variance = np.maximum(expected * (1 - expected / size), 1e-12)
    statistic = float(((events - expected) ** 2 / variance).sum())
    return HosmerLemeshow(statistic, float(chdtrc(len(groups) - 2, statistic)))


def calibration_slope(labels: ArrayLike, probabilities: ArrayLike) -> float:
    """The slope of a logistic regression of the outcome on the predicted log-odds.

    1 is right, and less says that the risks are too extreme.
    """
    outcomes = _floats(labels)
    log_odds = logit(probabilities)
    if len(np.unique(outcomes)) < 2 or np.ptp(log_odds) == 0:
        return nan
    design = np.array([log_odds, np.ones(len(log_odds))]).T
    return float(logistic_fit(design, outcomes)[0])


def observed_to_expected(labels: ArrayLike, probabilities: ArrayLike) -> float:
    """The events that happened over those predicted. Above 1, the risks are too low on the whole."""
    return _ratio(_floats(labels).sum(), _floats(probabilities).sum())


def at_threshold(labels: ArrayLike, probabilities: ArrayLike, threshold: ArrayLike) -> AtThreshold:
    """The figures that follow from calling each probability that reaches the threshold a positive.

    Give one threshold for all rows, or one for each.
    """
    had_outcome = _floats(labels) > 0
    positive = _floats(probabilities) >= _floats(threshold)
    true_positives = (had_outcome & positive).sum()
    true_negatives = (~had_outcome & ~positive).sum()
    sensitivity = _ratio(true_positives, had_outcome.sum())
    specificity = _ratio(true_negatives, (~had_outcome).sum())
    return AtThreshold(
        accuracy=_ratio(true_positives + true_negatives, len(had_outcome)),
        sensitivity=sensitivity,
        specificity=specificity,
        ss1=2 * sensitivity * specificity / ((sensitivity + specificity) or 1),
        ppv=_ratio(true_positives, positive.sum()),
    )


def best_threshold(labels: ArrayLike, probabilities: ArrayLike) -> float:
    """The threshold with the highest SS1. Give it held-out training predictions, never test ones."""
    levels, true, false = curve(labels, probabilities)
    sensitivity = true / max(true[-1], 1)
    specificity = 1 - false / max(false[-1], 1)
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
    random = np.random.default_rng(seed)
    rows = np.arange(len(patient))
    results: list[Any] = []
    for _ in range(draws):
        drawn = random.integers(len(codes) or 1, size=len(codes))
        times_drawn = np.bincount(drawn, minlength=len(codes))
        results.append(statistic(rows.repeat(times_drawn[patient])))
    values = np.ma.masked_invalid(results)
    # A draw without events has no AUROC: it is left out.
    columns = (column.compressed() for column in values.reshape(draws, -1).T)
    bounds = [np.quantile(column, [0.025, 0.975]) if len(column) else [nan, nan] for column in columns]
    return np.array(bounds).T.reshape(2, *values.shape[1:])


def estimate_table(
    statistic: Callable[[np.ndarray], ArrayLike], patients: Sequence[Hashable], draws: int
) -> list[list[Estimate]]:
    """A row of estimates for each model, all from the same draws. `statistic` gives the rows of figures."""
    values = np.asarray(statistic(np.arange(len(patients))), np.float64)
    lows, highs = bootstrap(statistic, patients, draws=draws)
    table = np.stack([values, lows, highs], axis=-1).tolist()
    return [[Estimate(value, low, high) for value, low, high in row] for row in table]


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
    outcomes = _floats(labels)
    risks = _floats(probabilities)

    def measure(rows: np.ndarray) -> list[float]:
        return [metric(outcomes[rows], risks[rows]) for metric in chosen.values()]

    lows, highs = bootstrap(measure, patients, draws=draws).tolist()
    return {name: (low, high) for name, low, high in zip(chosen, lows, highs, strict=True) if isfinite(low)}
