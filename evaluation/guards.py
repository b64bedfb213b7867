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
    """Refuse a cohort that has fewer than `fewest` patients with the outcome, or fewer without it.

    `left_out` counts the operations that are not in the cohort, by reason, for the message.
    """
    for label, word in ((True, "with"), (False, "without")):
        patients = len({case.patient for case in cohort.cases if case.label == label})
        if patients < fewest:
            others = "".join(f"; {count:,} left out: {why}" for why, count in left_out.items() if count)
            raise InvalidInput(
                "too-few-events",
                f"too few events to learn from: {patients} patients {word} {cohort.outcome} in "
                f"{len(cohort):,} operations, and {fewest} are needed{others}",
            )


def check_leaks(cohort: Cohort, allowed: Collection[str], names: Mapping[str, str]) -> None:
    """Refuse a cohort in which one input gives the outcome away, unless that input is `allowed`.

    `names` gives the table's column for a fact.
    """
    features = Features(cohort.spec)
    values = features.matrix([case.last for case in cohort.cases])
    for column, numbers in zip(features.columns, values.T, strict=True):
        name = names.get(column.source, column.source)
        if name in allowed or column.source in allowed:
            continue
        how = leak(numbers, cohort.labels)
        if how:
            raise InvalidInput(
                "leak",
                f"{name} gives the outcome away: {how}. Leave it out, or list it under not_leaks if it is "
                "truly known when the score is made",
            )


def leak(values: Floats, labels: Floats) -> str | None:
    """How one column gives the label away, in words, or None if it does not.

    It may do so by its order, by its values or by being there at all.
    """
    missing = np.isnan(values)
    present = values[~missing]
    if not len(present):
        return None
    edges = np.unique(present)
    like_an_index = len(edges) == len(values) >= _FEWEST_TO_TELL_AN_INDEX and (edges % 1 == 0).all()
    if like_an_index:
        return "it is a different whole number in every row, like an index, and may be sorted by outcome"

    if len(edges) > _GROUPS:
        edges = np.unique(np.quantile(present, np.arange(_GROUPS) / _GROUPS))
    group = np.where(missing, 0, edges.searchsorted(values, side="right"))
    size = np.bincount(group)
    events = np.bincount(group, labels)

    best = auroc(labels, _held_out_rates(group, labels, len(size)))
    for stand_in in (present.min() - 1, present.max() + 1):  # missing values rank lowest, then highest
        area = auroc(labels, np.where(missing, stand_in, values))
        best = max(best, max(area, 1 - area))
    if best >= LEAK_AUROC:
        return f"it reaches AUROC {best:.3f} by itself"

    certain = events[(events == size) & (size >= LEAK_CERTAIN_EVENTS)].sum()
    if certain >= LEAK_CERTAIN_SHARE * labels.sum() and labels.mean() < 0.2:
        return f"all {certain:.0f} operations with certain values of it had the outcome"
    return None


def _held_out_rates(group: np.ndarray, labels: Floats, group_count: int) -> Floats:
    """For each row, the rate of the outcome in its group.

    Each half of the rows is scored by the other's rates, so that a rare value cannot predict itself.
    """
    half = np.random.default_rng(0).permutation(len(labels)) % 2 == 0
    rates = np.empty(len(labels))
    for side in (half, ~half):
        counts = np.bincount(group[~side], minlength=group_count)
        events = np.bincount(group[~side], labels[~side], minlength=group_count)
        rates[side] = ((events + labels.mean()) / (counts + 1))[group[side]]
    return rates
