"""Reasons not to train: too few events to learn from, or an input that gives the outcome away."""

from collections.abc import Collection, Mapping

import numpy as np

from ..models.cohort import Cohort
from ..models.gbdt.features import Features
from ..models.inputs import Floats
from ..models.metrics import auroc
from ..schemas.record import InvalidInput

LEAK_AUROC = 0.96
"""Whole models seldom reach it, and no honest single factor does."""
LEAK_CERTAIN_EVENTS = 20
LEAK_CERTAIN_SHARE = 0.3
"""A rare value is also a leak if it is always followed by the outcome, and accounts for so many events."""

_GROUPS = 50
_FEWEST_TO_TELL_AN_INDEX = 200


def check_events(cohort: Cohort, fewest: int, left_out: Mapping[str, int]) -> None:
    for had, word in ((True, "with"), (False, "without")):
        patients = len({case.patient for case in cohort.cases if case.label == had})
        if patients < fewest:
            others = "".join(f"; {count:,} left out: {why}" for why, count in left_out.items() if count)
            raise InvalidInput(
                "too-few-events",
                f"too few events to learn from: {patients} patients {word} {cohort.outcome} in "
                f"{len(cohort):,} operations, and {fewest} are needed{others}",
            )


def check_leaks(cohort: Cohort, allowed: Collection[str], names: Mapping[str, str]) -> None:
    """`names` gives the table's column for a fact."""
    features = Features(cohort.spec)
    values = features.matrix([case.last for case in cohort.cases])
    for column, numbers in zip(features.columns, values.T, strict=True):
        name = names.get(column.source, column.source)
        if name not in allowed and column.source not in allowed and (how := leak(numbers, cohort.labels)):
            raise InvalidInput(
                "leak",
                f"{name} gives the outcome away: {how}. Leave it out, or list it under not_leaks if it is "
                "truly known when the score is made",
            )


def leak(values: Floats, labels: Floats) -> str | None:
    """How one column predicts the label, by its order, by its values or by being there at all."""
    missing = np.isnan(values)
    present = values[~missing]
    if not len(present):
        return None
    edges = np.unique(present)
    if len(edges) == len(values) >= _FEWEST_TO_TELL_AN_INDEX and (edges % 1 == 0).all():
        return "it is a different whole number in every row, like an index, and may be sorted by outcome"
    if len(edges) > _GROUPS:
        edges = np.unique(np.quantile(present, np.arange(_GROUPS) / _GROUPS))
    group = np.where(missing, 0, edges.searchsorted(values, side="right"))
    size, events = np.bincount(group), np.bincount(group, labels)
    # Each half of the rows is scored by the other's rates, so that a rare value cannot predict itself.
    half, rates = np.random.default_rng(0).permutation(len(labels)) % 2 == 0, np.empty(len(labels))
    for side in (half, ~half):
        counts, had = (np.bincount(group[~side], weights, len(size)) for weights in (None, labels[~side]))
        rates[side] = ((had + labels.mean()) / (counts + 1))[group[side]]
    ordered = (
        auroc(labels, np.where(missing, end, values)) for end in (present.min() - 1, present.max() + 1)
    )
    best = max(auroc(labels, rates), *(max(area, 1 - area) for area in ordered))
    if best >= LEAK_AUROC:
        return f"it reaches AUROC {best:.3f} by itself"
    certain = events[(events == size) & (size >= LEAK_CERTAIN_EVENTS)].sum()
    if certain >= LEAK_CERTAIN_SHARE * labels.sum() and labels.mean() < 0.2:
        return f"all {certain:.0f} operations with certain values of it had the outcome"
    return None
