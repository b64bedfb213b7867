"""A report's numbers in words."""

from collections.abc import Iterator
from math import isnan

from ...models.metrics import Estimate
from ...models.roster import Roster
from ...schemas.outcomes import OUTCOMES
from ...schemas.outputs import Provenance
from ...schemas.record import as_datetime
from ..drift import SCORE
from .burden import Budget
from .findings import HEADLINE, Judged, Report
from .sample import Sample

ABSENT = "\N{EN DASH}"
FEW_EVENTS = 100
LOW_COVERAGE = 0.9
ABOUT_RIGHT = 1.25
"""Risks are called right only if the whole interval of observed over expected is within this factor of 1."""


def number(value: float | None, form: str = ".3f") -> str:
    """A value in the given format, with a true minus sign. A dash stands for an unknown one."""
    return ABSENT if value is None or isnan(value) else format(value, form).replace("-", "\N{MINUS SIGN}")


def span(estimate: Estimate, form: str = ".3f") -> str:
    """An estimate's interval as "low to high", or nothing if it has none."""
    return "" if isnan(estimate.low) else f"{number(estimate.low, form)} to {number(estimate.high, form)}"


def stated(estimate: Estimate, form: str = ".3f") -> str:
    """An estimate's value, followed by its interval in brackets if it has one."""
    bounds = span(estimate, form)
    return number(estimate.value, form) + (f" ({bounds})" if bounds else "")


def duration(minutes: float) -> str:
    """A length of time in minutes, or in hours from two hours up."""
    if isnan(minutes):
        return ABSENT
    return f"{minutes:.0f} min" if minutes < 120 else f"{minutes / 60:.1f} h"


def p_value(p: float) -> str:
    """A p-value as journals print it: to three places, or as "p < 0.001"."""
    return "p < 0.001" if p < 0.001 else f"p = {number(p)}"


def day(at: int) -> str:
    """The date of a time in UTC, as year-month-day."""
    return f"{as_datetime(at):%Y-%m-%d}"


def outcome(report: Report) -> str:
    """Exactly what the report's outcome is."""
    return OUTCOMES[report.outcome].definition(report.label)


def summary(report: Report, sample: Sample) -> Iterator[str]:
    """The report in a few lines for a terminal: the counts, main figures, conclusions and cautions."""
    coverage = report.coverage
    yield (
        f"{outcome(report)}: {coverage.events:,} in {coverage.evaluated:,} operations. Left out: "
        f"{coverage.trained_on:,} of training patients, {coverage.unscored:,} without a score, "
        f"{coverage.unlabelled:,} without a known outcome."
    )
    for bundle in report.bundles:
        auroc, auprc, brier = (bundle.figures[name] for name in HEADLINE)
        yield f"{bundle.name}: AUROC {stated(auroc)}, AUPRC {stated(auprc)}, Brier {stated(brier, '.4f')}"
    yield from conclusions(report)
    yield from cautions(report, sample)


def conclusions(report: Report) -> Iterator[str]:
    """What a reader in a hurry should take away."""
    for difference in report.differences:
        gap = difference.figures["auroc"]
        first = _name(difference.first)
        second = _name(difference.second)
        if gap.excludes_zero and gap.value > 0:
            yield _ranks_better(second, first, gap)
        elif gap.excludes_zero:
            yield _ranks_better(first, second, Estimate(-gap.value, -gap.high, -gap.low))
        elif not isnan(gap.value):
            yield (
                f"These data do not show that {second} ranks patients better or worse than {first}: "
                f"AUROC differs by {stated(gap, '+.3f')}."
            )
    for bundle in report.bundles:
        yield " ".join([_calibration(bundle), *_alerts(bundle, report.options.budget)])


def _ranks_better(better: str, worse: str, gain: Estimate) -> str:
    return f"{better} ranks patients better than {worse}: its AUROC is higher by {stated(gain)}."


def _calibration(bundle: Judged) -> str:
    """Say whether a bundle's risks are right on average, and whether they are too extreme or too timid."""
    name = _name(bundle.name)
    ratio = bundle.figures["observed_to_expected"]
    slope = bundle.figures["calibration_slope"]
    if not ratio.value > 0:
        return f"{name} had no outcome to predict."
    said = (
        f"{name} gives risks that are {_risk_level(ratio)} on average: "
        f"observed over expected is {stated(ratio, '.2f')}."
    )
    if slope.high < 1:
        return f"{said} They are too extreme: the slope is {stated(slope, '.2f')}."
    if slope.low > 1:
        return f"{said} They are too timid: the slope is {stated(slope, '.2f')}."
    return said


def _risk_level(ratio: Estimate) -> str:
    """What the interval of observed over expected says of a bundle's risks."""
    if ratio.low > 1:
        return "too low"
    if ratio.high < 1:
        return "too high"
    if ratio.low >= 1 / ABOUT_RIGHT and ratio.high <= ABOUT_RIGHT:
        return "about right"
    return "not shown to be right or wrong"


def _alerts(bundle: Judged, budget: Budget | None) -> Iterator[str]:
    """Say what a bundle's alerts would have caught, and which threshold meets the budget."""
    if not bundle.alerts:
        return
    load = bundle.alerts.as_set
    within = bundle.alerts.within_budget
    alerted = f"It would have alerted in {load.operations_alerted:.0%} of operations"
    if load.caught > 0:
        cost = f"{load.alerts_per_true_case:.1f} alerts for each one caught"
        yield f"{alerted} and caught {load.caught:.0%} of outcomes, at {cost}."
    else:
        yield f"{alerted} and caught no outcome."
    if budget and within:
        caught = number(within.caught, ".0%")
        yield f"A threshold of {within.threshold:g} meets the budget of {budget} and catches {caught}."
    elif budget:
        yield f"No threshold tried meets the budget of {budget}."


def _name(name: str) -> str:
    return f"\N{LEFT DOUBLE QUOTATION MARK}{name}\N{RIGHT DOUBLE QUOTATION MARK}"


def cautions(report: Report, sample: Sample) -> Iterator[str]:
    """Reasons to trust the figures less."""
    coverage = report.coverage
    if report.simulated:
        yield "These operations are simulated. The figures say nothing about real patients."
    if coverage.events < FEW_EVENTS:
        yield (
            f"Only {coverage.events} operations had the outcome. With fewer than about {FEW_EVENTS}, "
            "read the intervals and not the values."
        )
    if coverage.evaluated < LOW_COVERAGE * (coverage.evaluated + coverage.unlabelled):
        yield (
            f"{coverage.unlabelled:,} scored operations have no known outcome. "
            "If they differ from the rest, the figures are biased."
        )
    if coverage.unscored > (1 - LOW_COVERAGE) * (coverage.selected - coverage.trained_on):
        yield f"{coverage.unscored:,} operations had too little data for a score, and are left out."
    if sample.policy.outcomes and report.outcome not in sample.policy.outcomes:
        yield f"The policy has no rule for {report.outcome}, so each bundle's own threshold was used."
    for judged, (_, bundle) in zip(report.bundles, sample.contenders, strict=True):
        name = _name(judged.name)
        if judged.provenance is Provenance.SIMULATED and not report.simulated:
            yield f"{name} was trained on simulated data."
        roster = Roster.of(bundle.files)
        if not roster.digests:
            yield f"{name} has no record of its training patients, so some may be among these."
        elif judged.provenance is Provenance.SITE and (sample.key_pin or "") not in roster:
            yield (
                f"{name} cannot recognise its training patients, so some may be among these: "
                "it knows them only under the PERIOP_PSEUDONYM_KEY that it was trained with."
            )
        yield from _drift_cautions(judged)


def _drift_cautions(bundle: Judged) -> Iterator[str]:
    """Warn of inputs that these operations lack, and of what lies far from the training cohort."""
    name = _name(bundle.name)
    absent = [row.name for row in bundle.drift if row.missing == 1 and row.training_missing < 0.5]
    if absent:
        yield f"{name} reads inputs that none of these operations has: {', '.join(absent)}."

    moved = [row.name for row in bundle.drift if row.large]
    moved_inputs = [column for column in moved if column != SCORE]
    what = []
    if SCORE in moved:
        what.append("the scores")
    if moved_inputs:
        what.append(f"{len(moved_inputs)} of the inputs")
    if what:
        yield f"For {name}, {' and '.join(what)} lie far from the training cohort: see Drift."
