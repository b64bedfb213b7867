"""Charts of accuracy and alert burden, with every bundle on the same axes."""

from collections.abc import Sequence
from functools import partial
from math import ceil, nan

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from ...models.drawing import GREY, HALF, THIRD, WHOLE, SvgChart, chart, colour, percent
from ...models.metrics import Estimate, curve
from .accuracy import net_benefit
from .findings import Report
from .sample import Sample

_MOST_POINTS = 400


def accuracy_charts(report: Report, sample: Sample) -> list[SvgChart]:
    """ROC, precision and recall, calibration and net benefit. There are none if all labels are alike."""
    if not 0 < report.coverage.events < report.coverage.evaluated:
        return []
    dots = "A dot marks each bundle's threshold."
    return [
        chart("ROC", f"{dots} The diagonal is chance.", partial(_roc, report, sample), HALF, 3.7),
        chart(
            "Precision and recall",
            f"{dots} The dashed line is the share of operations with the outcome.",
            partial(_precision, report, sample),
            HALF,
            3.7,
        ),
        chart(
            "Calibration",
            "Operations in tenths by risk, with Wilson intervals. Above the diagonal, the risks are too low.",
            partial(_calibration, report),
            HALF,
            3.7,
        ),
        chart(
            "Net benefit",
            "A bundle is worth acting on at the thresholds where it beats acting on everyone and on no one.",
            partial(_net_benefit, sample),
            HALF,
            3.7,
        ),
    ]


def time_charts(report: Report) -> list[SvgChart]:
    """A small chart of each figure as the operation goes on. There are none without two stages."""
    if len(report.bundles[0].over_time) < 2:
        return []
    titles = {
        "auroc": "AUROC",
        "auprc": "AUPRC",
        "brier": "Brier score",
        "observed_to_expected": "Observed over expected",
        "sensitivity": "Sensitivity",
        "specificity": "Specificity",
    }
    return [chart(title, "", partial(_over_time, report, name), THIRD, 2.4) for name, title in titles.items()]


def burden_charts(report: Report) -> list[SvgChart]:
    """What alerts catch, and how many each threshold raises. There are none for a table."""
    if report.bundles[0].alerts is None:
        return []
    return [
        chart(
            "What more alerts buy",
            "Each point is a threshold, and the large dot is the one in use.",
            partial(_caught_by_alerts, report),
            HALF,
            3.5,
        ),
        chart(
            "Alerts by threshold",
            "An alert stays raised while risk is high, so a very low threshold gives one long alert to all.",
            partial(_by_threshold, report),
            HALF,
            3.5,
        ),
    ]


def month_charts(report: Report) -> list[SvgChart]:
    """AUROC and observed over expected by month, if at least two months have figures."""
    if sum(bool(month.cell.figures) for month in report.months) < 2:
        return []
    return [chart("Month by month", "Suppressed months are gaps.", partial(_months, report), WHOLE, 2.8)]


def _thinned(*columns: np.ndarray) -> list[np.ndarray]:
    """The same evenly spaced rows of each column, at most `_MOST_POINTS` of them."""
    kept = np.unique(np.linspace(0, len(columns[0]) - 1, _MOST_POINTS).astype(int))
    return [column[kept] for column in columns]


def _percent(axes: Axes, which: str) -> None:
    """Mark the axes that `which` names, such as "xy", in per cent."""
    for axis in which:
        getattr(axes, f"{axis}axis").set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        getattr(axes, f"{axis}axis").set_major_formatter(percent)


def _dot(axes: Axes, x: float, y: float, index: int) -> None:
    """Mark the threshold in use, in the colour of the bundle at `index`."""
    axes.plot(x, y, "o", color=colour(index), markersize=8, markeredgecolor="white", zorder=3)


def _roc(report: Report, sample: Sample, figure: Figure) -> None:
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1)
    for index, (bundle, risks) in enumerate(zip(report.bundles, sample.risks, strict=True)):
        _, true, false = curve(sample.labels, risks)
        x, y = _thinned(np.append(0, false / false[-1]), np.append(0, true / true[-1]))
        axes.plot(x, y, color=colour(index), label=bundle.name)
        _dot(axes, 1 - bundle.figures["specificity"].value, bundle.figures["sensitivity"].value, index)
    axes.set(xlabel="False positive rate", ylabel="Sensitivity", xlim=(0, 1), ylim=(0, 1.01))
    _percent(axes, "xy")
    axes.legend(loc="lower right")


def _precision(report: Report, sample: Sample, figure: Figure) -> None:
    axes = figure.subplots()
    axes.axhline(float(sample.labels.mean()), linestyle="--", color=GREY, linewidth=1)
    for index, (bundle, risks) in enumerate(zip(report.bundles, sample.risks, strict=True)):
        _, true, false = curve(sample.labels, risks)
        rises = np.diff(true, prepend=0) > 0
        x, y = _thinned(true[rises] / true[-1], (true / (true + false))[rises])
        axes.step(np.append(0, x), np.append(y[0], y), color=colour(index), label=bundle.name)
        _dot(axes, bundle.figures["sensitivity"].value, bundle.figures["ppv"].value, index)
    axes.set(xlabel="Recall (sensitivity)", ylabel="Precision (PPV)", xlim=(0, 1), ylim=(0, 1.01))
    _percent(axes, "xy")
    axes.legend(loc="upper right")


def _bars(axes: Axes, x: Sequence[float], estimates: Sequence[Estimate], index: int, name: str) -> None:
    """Draw one bundle's estimates as a line, with a bar for each interval."""
    values, lows, highs = _values_and_bounds(estimates)
    axes.vlines(x, lows, highs, colour(index), linewidth=1, alpha=0.55)
    axes.plot(x, values, "o-", color=colour(index), markersize=4, label=name)


def _values_and_bounds(estimates: Sequence[Estimate]) -> tuple[list[float], list[float], list[float]]:
    values = [estimate.value for estimate in estimates]
    lows = [estimate.low for estimate in estimates]
    highs = [estimate.high for estimate in estimates]
    return values, lows, highs


def _calibration(report: Report, figure: Figure) -> None:
    axes = figure.subplots()
    groups = [group for bundle in report.bundles for group in bundle.calibration]
    top = 1.05 * max(max(group.predicted, group.observed.high) for group in groups)
    axes.plot([0, top], [0, top], "--", color=GREY, linewidth=1)
    for index, bundle in enumerate(report.bundles):
        predicted = [group.predicted for group in bundle.calibration]
        observed = [group.observed for group in bundle.calibration]
        _bars(axes, predicted, observed, index, bundle.name)
    axes.set(xlabel="Predicted risk", ylabel="Observed", xlim=(0, min(top, 1)), ylim=(0, min(top, 1)))
    _percent(axes, "xy")
    axes.legend(loc="upper left")


def _net_benefit(sample: Sample, figure: Figure) -> None:
    axes = figure.subplots()
    labels = sample.labels
    rate = labels.mean()
    top = min(max(np.quantile(sample.risks, 0.99), 2 * rate, *sample.thresholds), 0.9)
    levels = np.linspace(0, top, 60).tolist()
    everyone = [net_benefit(labels, np.ones(len(labels)), level) for level in levels]
    axes.plot(levels, 100 * np.array(everyone), "--", color=GREY, linewidth=1, label="act on everyone")
    axes.axhline(0, linestyle=":", color=GREY, label="act on no one")
    for index, (name, risks) in enumerate(zip(sample.names, sample.risks, strict=True)):
        gains = [100 * net_benefit(labels, risks, level) for level in levels]
        axes.plot(levels, gains, color=colour(index), label=name)
    axes.set(xlabel="Threshold", ylabel="Net true positives per 100 operations")
    axes.set(xlim=(0, top), ylim=(-12 * rate, 105 * rate))
    _percent(axes, "x")
    axes.legend(loc="upper right")


def _over_time(report: Report, name: str, figure: Figure) -> None:
    axes = figure.subplots()
    in_hours = report.bundles[0].over_time[-1].minutes > 180
    unit = "Hours" if in_hours else "Minutes"
    scale = 60 if in_hours else 1
    for index, bundle in enumerate(report.bundles):
        times = [stage.minutes / scale for stage in bundle.over_time]
        values, lows, highs = _values_and_bounds([stage.figures[name] for stage in bundle.over_time])
        axes.fill_between(times, lows, highs, color=colour(index), alpha=0.13, linewidth=0)
        axes.plot(times, values, "o-", color=colour(index), markersize=3, label=bundle.name)
    if name == "observed_to_expected":
        axes.axhline(1, linestyle="--", color=GREY, linewidth=1)
    if name in ("sensitivity", "specificity"):
        _percent(axes, "y")
    if name == "auroc":
        axes.legend(loc="lower right")
    axes.set(xlabel=f"{unit} from the start")


def _caught_by_alerts(report: Report, figure: Figure) -> None:
    axes = figure.subplots()
    for index, bundle in enumerate(report.bundles):
        alerts = bundle.alerts
        if alerts:
            loads = sorted([alerts.as_set, *alerts.sweep], key=lambda load: load.threshold)
            rates = [load.per_operation for load in loads]
            caught = [load.caught for load in loads]
            axes.plot(rates, caught, ".-", color=colour(index), markersize=4, label=bundle.name)
            _dot(axes, alerts.as_set.per_operation, alerts.as_set.caught, index)
    axes.set(xlabel="Alerts per operation", ylabel="Outcomes caught", xlim=(0, None), ylim=(0, 1.02))
    _percent(axes, "y")
    axes.legend(loc="lower right")


def _by_threshold(report: Report, figure: Figure) -> None:
    axes = figure.subplots()
    budget = report.options.budget
    per = budget.per if budget else "operation"
    field = "per_" + per.replace("-", "_")
    for index, bundle in enumerate(report.bundles):
        alerts = bundle.alerts
        if alerts:
            loads = sorted([alerts.as_set, *alerts.sweep], key=lambda load: load.threshold)
            thresholds = [load.threshold for load in loads]
            rates = [getattr(load, field) for load in loads]
            axes.plot(thresholds, rates, color=colour(index), label=bundle.name)
            _dot(axes, alerts.as_set.threshold, getattr(alerts.as_set, field), index)
    if budget:
        axes.axhline(budget.alerts, linestyle="--", color=GREY, linewidth=1, label="budget")
    axes.set(xlabel="Threshold", ylabel=f"Alerts per {per}", xscale="log", ylim=(0, None))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.legend(loc="upper right")


def _months(report: Report, figure: Figure) -> None:
    cells = [month.cell for month in report.months]
    gap = Estimate(nan, nan, nan)
    labels = {"auroc": "AUROC", "observed_to_expected": "Observed over expected"}
    for axes, (name, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for index, bundle in enumerate(report.bundles):
            found = [cell.figures[index][name] if cell.figures else gap for cell in cells]
            _bars(axes, [place + 0.08 * index for place in range(len(cells))], found, index, bundle.name)
        ticks = range(0, len(cells), ceil(len(cells) / 6))
        axes.set_xticks(ticks, [cells[tick].name for tick in ticks])
        axes.set(ylabel=label)
    figure.axes[1].axhline(1, linestyle="--", color=GREY, linewidth=1)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=6)
