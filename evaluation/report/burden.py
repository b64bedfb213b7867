"""How many alerts a bundle would have raised, what they would have caught, and how early."""

import re
from collections.abc import Sequence
from math import nan
from typing import Literal

import msgspec
import numpy as np

from ...models.inputs import Floats
from ...models.metrics import Estimate
from ...schemas.record import InvalidInput
from ...storage.archive import OperationRow
from .accuracy import estimates
from .sample import Sample, operations_per_theatre_day
from .sweep import THRESHOLDS


class Budget(msgspec.Struct):
    """The most alerts that a site will accept, on average, for each operation or theatre-day."""

    alerts: float
    per: Literal["operation", "theatre-day"]

    @classmethod
    def parse(cls, text: str) -> "Budget":
        """Read `--budget`, such as `0.2/operation` or `2 per theatre-day`."""
        found = re.fullmatch(r"(\d*\.?\d+) *(?:/|per) *(operation|theatre[- ]day)", text.strip().lower())
        if not found:
            raise InvalidInput("bad-setting", f"--budget is {text!r}: write 0.2/operation or 2/theatre-day")
        return cls(float(found[1]), "operation" if found[2] == "operation" else "theatre-day")

    def __str__(self) -> str:
        return f"{self.alerts:g} per {self.per}"

    def check(self, operations: Sequence[OperationRow]) -> None:
        """Refuse a budget per theatre-day if the operations lack theatres or dates."""
        if self.per == "theatre-day" and operations_per_theatre_day(operations) is None:
            raise InvalidInput("bad-setting", "these operations lack theatres or dates: budget per operation")


class Load(msgspec.Struct):
    """The alerts at one threshold, and what they caught.

    Rates count unlabelled operations too, because those would also have alerted.
    """

    threshold: float
    alerts: int
    per_operation: float
    per_theatre_day: float
    operations_alerted: float
    caught: float
    """The share of operations with the outcome in which an alert was raised."""
    alerts_per_true_case: float
    """Alerts in labelled operations, for each one caught."""
    lead_min: tuple[float, float, float]
    """Quartiles, among those caught."""


class Burden(msgspec.Struct):
    """One bundle's alerts: at the threshold in use (`as_set`), and at each threshold of the sweep."""

    as_set: Load
    intervals: dict[str, Estimate]
    """For `as_set`."""
    sweep: list[Load]
    within_budget: Load | None
    """The lowest threshold that meets the budget, as do all above it."""
    monitor_alerts_per_operation: float


def burden(sample: Sample, index: int, budget: Budget | None, draws: int) -> Burden | None:
    """The alert burden of the contender at `index`. None for a table, whose rows have no course in time."""
    traces = sample.traces[index]
    histories = sample.histories(index, sample.scored)
    if not histories:
        return None
    # An operation that got no score raised no alert, and its outcome was missed: it stays in the count.
    subjects = sample.unseen
    alerts = np.zeros((1 + len(THRESHOLDS), len(subjects)))
    leads = np.full_like(alerts, nan)
    silences = 0
    for column, subject in enumerate(subjects):
        trace = traces.get(subject.operation_id)
        if trace and trace.timeline:
            alerts[:, column] = trace.timeline.swept.alerts
            leads[:, column] = trace.timeline.swept.lead_min
            silences += trace.timeline.monitor_alerts
    labels = np.array([nan if subject.label is None else subject.label for subject in subjects])
    per_day = sample.operations_per_theatre_day or nan
    thresholds = (sample.thresholds[index], *THRESHOLDS)
    loads = [
        _load(threshold, alerts[row], leads[row], labels, per_day) for row, threshold in enumerate(thresholds)
    ]
    as_set, *sweep = loads

    names = ("per_operation", "per_theatre_day", "operations_alerted", "caught", "alerts_per_true_case")

    def statistic(rows: np.ndarray) -> list[float]:
        load = _load(as_set.threshold, alerts[0, rows], leads[0, rows], labels[rows], per_day)
        return [*(getattr(load, name) for name in names), load.lead_min[1]]

    patients = [subject.patient for subject in subjects]
    return Burden(
        as_set=as_set,
        intervals=estimates((*names, "lead_min"), statistic, patients, draws),
        sweep=sweep,
        within_budget=_within(budget, sorted(loads, key=lambda load: load.threshold)) if budget else None,
        monitor_alerts_per_operation=silences / len(histories),
    )


def _load(threshold: float, alerts: Floats, leads: Floats, labels: Floats, per_day: float) -> Load:
    """Sum up each operation's alerts and lead time at one threshold. An unknown label is NaN."""
    with_outcome = labels == 1
    caught = with_outcome & (alerts > 0)
    low, median, high = np.quantile(leads[caught], [0.25, 0.5, 0.75]).tolist() if caught.any() else [nan] * 3
    return Load(
        threshold=threshold,
        alerts=int(alerts.sum()),
        per_operation=float(alerts.mean()),
        per_theatre_day=float(alerts.mean() * per_day),
        operations_alerted=float((alerts > 0).mean()),
        caught=float(caught.sum() / (with_outcome.sum() or nan)),
        alerts_per_true_case=float(alerts[~np.isnan(labels)].sum() / (caught.sum() or nan)),
        lead_min=(low, median, high),
    )


def _within(budget: Budget, loads: list[Load]) -> Load | None:
    """Of loads in order of threshold, the lowest that meets the budget as do all above it."""
    # A very low threshold raises one alert and never clears it, so fewer alerts can come from lowering it.
    best = None
    for load in reversed(loads):
        rate = load.per_operation if budget.per == "operation" else load.per_theatre_day
        if not rate <= budget.alerts:  # an unknown rate is NaN, and meets no budget
            break
        best = load
    return best
