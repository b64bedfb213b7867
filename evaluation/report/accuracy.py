"""Discrimination and calibration, with intervals that resample patients."""

from collections.abc import Callable, Sequence
from itertools import combinations
from math import nan

import msgspec
import numpy as np
from scipy.stats import binomtest

from ...models import metrics
from ...models.inputs import Floats
from ...models.metrics import Estimate
from .sample import Sample
from .traces import ScoreHistory

_METRICS = {
    "auroc": metrics.auroc,
    "auprc": metrics.auprc,
    "brier": metrics.brier,
    "observed_to_expected": metrics.observed_to_expected,
    "calibration_slope": metrics.calibration_slope,
}
FIGURES = (*_METRICS, *metrics.AtThreshold._fields, "net_benefit")
_STEPS_MIN = (5, 10, 15, 20, 30, 60, 120, 180, 240, 360, 720, 1_440)
_MOST_STEPS = 10


class RiskGroup(msgspec.Struct):
    """A point on the calibration curve: operations of like risk, and the share that had the outcome."""

    operations: int
    predicted: float
    observed: Estimate


class AccuracyAtTime(msgspec.Struct):
    """The figures for the scores that stood this long after entering the theatre.

    A finished operation keeps its last score.
    """

    minutes: int
    operations: int
    figures: dict[str, Estimate]


class Difference(msgspec.Struct):
    """How two contenders' figures differ: `second` minus `first`, on the same draws of patients."""

    first: str
    second: str
    figures: dict[str, Estimate]


def estimates(
    names: Sequence[str],
    statistic: Callable[[np.ndarray], Sequence[float]],
    patients: Sequence[str],
    draws: int,
) -> dict[str, Estimate]:
    """Named figures with their bootstrap intervals, from `draws` resamplings of the patients.

    `statistic` gives one value for each name, from the rows that it is given.
    """
    (row,) = metrics.estimate_table(lambda rows: [statistic(rows)], patients, draws)
    return dict(zip(names, row, strict=True))


def net_benefit(labels: Floats, risks: Floats, threshold: float) -> float:
    """True positives per operation, less the false ones weighted by the threshold's odds (Vickers 2006)."""
    called = risks >= threshold
    true_positives = labels[called].sum()
    false_positives = called.sum() - true_positives
    return float(true_positives - false_positives * threshold / max(1 - threshold, 1e-9)) / len(labels)


def overall(sample: Sample, draws: int) -> tuple[list[dict[str, Estimate]], list[Difference]]:
    """Each contender's `FIGURES`, and the difference between each pair."""
    pairs = list(combinations(range(len(sample.names)), 2))

    def statistic(rows: np.ndarray) -> Floats:
        labels = sample.labels[rows]
        own = [
            _figure_values(labels, risks, threshold)
            for risks, threshold in zip(sample.risks[:, rows], sample.thresholds, strict=True)
        ]
        return np.array([*own, *(own[second] - own[first] for first, second in pairs)])

    table = metrics.estimate_table(statistic, sample.patients, draws)
    found = [dict(zip(FIGURES, row, strict=True)) for row in table]
    names = sample.names
    differences = [
        Difference(names[first], names[second], figures)
        for (first, second), figures in zip(pairs, found[len(names) :], strict=True)
    ]
    return found[: len(names)], differences


def _figure_values(labels: Floats, risks: Floats, threshold: float) -> Floats:
    """One contender's value for each of `FIGURES`."""
    values = [metric(labels, risks) for metric in _METRICS.values()]
    values += metrics.at_threshold(labels, risks, threshold)
    values.append(net_benefit(labels, risks, threshold))
    return np.array(values)


def calibration_curve(labels: Floats, risks: Floats) -> list[RiskGroup]:
    """Hosmer and Lemeshow's groups, each with a Wilson interval."""
    groups = []
    for size, events, expected in metrics.risk_groups(labels, risks):
        low, high = binomtest(round(events), size).proportion_ci(method="wilson")
        groups.append(RiskGroup(size, expected / size, Estimate(events / size, float(low), float(high))))
    return groups


def over_time(sample: Sample, draws: int) -> list[list[AccuracyAtTime]]:
    """Each contender's accuracy at stages through the operation. A table's rows have none.

    A stage takes the operations that every contender had scored by then, and needs half of those judged.
    """
    histories = [sample.histories(index, sample.judged) for index in range(len(sample.traces))]
    stages: list[list[AccuracyAtTime]] = [[] for _ in histories]
    if not histories[0]:
        return stages
    times = _stage_times([history for own in histories for history in own])
    # [contenders, operations, times]
    standing = np.array([[_standing_risks(history, times) for history in own] for own in histories])
    for minutes, risks in zip(times.tolist(), standing.transpose(2, 0, 1), strict=True):
        rows = np.flatnonzero(~np.isnan(risks).any(axis=0))
        if 2 * len(rows) >= len(sample.labels):
            patients = [sample.patients[row] for row in rows]
            for own, scores, threshold in zip(stages, risks[:, rows], sample.thresholds, strict=True):
                figures = _stage_figures(sample.labels[rows], scores, threshold, patients, draws)
                own.append(AccuracyAtTime(minutes, len(rows), figures))
    return stages


def _stage_times(histories: Sequence[ScoreHistory]) -> np.ndarray:
    """The stages in minutes from the start: round steps, until most scores have stopped moving."""
    last_moves = [history.minutes[history.risks != history.risks[-1]].max(initial=0) for history in histories]
    span = np.quantile(last_moves, 0.9)
    step = next((step for step in _STEPS_MIN if step * _MOST_STEPS > span), _STEPS_MIN[-1])
    times = np.arange(min(span // step + 2, _MOST_STEPS + 1), dtype=int) * step
    return np.union1d(times, [step // 3, step * 2 // 3])  # scores move most at the start


def _standing_risks(history: ScoreHistory, times: np.ndarray) -> Floats:
    """The latest score at each of these times, or NaN before the first."""
    return np.append(nan, history.risks)[history.minutes.searchsorted(times, "right")]


def _stage_figures(
    labels: Floats, risks: Floats, threshold: float, patients: list[str], draws: int
) -> dict[str, Estimate]:
    names = ("auroc", "auprc", "brier", "observed_to_expected")

    def statistic(rows: np.ndarray) -> list[float]:
        outcomes = labels[rows]
        scores = risks[rows]
        called = metrics.at_threshold(outcomes, scores, threshold)
        found = [_METRICS[name](outcomes, scores) for name in names]
        benefit = net_benefit(outcomes, scores, threshold)
        return [*found, called.sensitivity, called.specificity, called.ss1, benefit]

    return estimates((*names, "sensitivity", "specificity", "ss1", "net_benefit"), statistic, patients, draws)
