"""Performance by kind of patient and by month, without cells so small that they point to someone."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np

from ...models import metrics
from ...models.inputs import Facts
from ...models.metrics import Estimate
from ...schemas.his import Urgency
from ...schemas.record import as_datetime
from .accuracy import estimates
from .sample import Sample

MOST_PROCEDURES = 12
UNKNOWN, OTHER = "not recorded", "all others"
_AGES = (18, 45, 65, 80)
_AGE_BANDS = ("under 18", "18 to 44", "45 to 64", "65 to 79", "80 and over")
_ORDER = (*_AGE_BANDS, *(urgency.lower() for urgency in Urgency))


class Cell(msgspec.Struct):
    """A suppressed cell has no events or figures, and no size either if any such size is small."""

    name: str
    operations: int | None
    events: int | None = None
    figures: list[dict[str, Estimate]] = []
    """For each contender: `auroc`, `observed_to_expected`, `sensitivity` and `specificity`."""


class Month(msgspec.Struct):
    cell: Cell
    label_coverage: float | None
    """The share of scored operations whose outcome is known."""


def subgroups(sample: Sample, min_cell: int, draws: int) -> dict[str, list[Cell]]:
    """A way of grouping is left out if it puts everyone in one group."""
    facts = [sample.traces[0][subject.operation_id].facts for subject in sample.judged]
    procedures = _texts(facts, "procedure")
    counts = Counter(procedures).most_common(MOST_PROCEDURES)
    common = {UNKNOWN, *(name for name, count in counts if count >= min_cell)}
    ages = (known.get("age_years") for known in facts)
    ways = {
        "Age": [_AGE_BANDS[bisect_right(_AGES, age)] if isinstance(age, float) else UNKNOWN for age in ages],
        "Sex": _texts(facts, "sex"),
        "ASA": _texts(facts, "asa"),
        "Urgency": _texts(facts, "urgency"),
        "Procedure": [name if name in common else OTHER for name in procedures],
    }
    return {
        way: _cells(sample, names, min_cell, draws, pool=True)
        for way, names in ways.items()
        if len(set(names)) > 1
    }


def months(sample: Sample, min_cell: int, draws: int) -> list[Month]:
    """In UTC. Empty if the operations have no dates."""
    scored = Counter(_month(subject.date) for subject in sample.scored)
    if set(scored) == {UNKNOWN}:
        return []
    names = [_month(subject.date) for subject in sample.judged]
    cells, known = (
        {cell.name: cell for cell in _cells(sample, names, min_cell, draws, pool=False)},
        Counter(names),
    )
    return [
        Month(cells.get(name, Cell(name, 0, 0)), known[name] / count if count >= min_cell else None)
        for name, count in sorted(scored.items())
    ]


def _month(date: int | None) -> str:
    return UNKNOWN if date is None else f"{as_datetime(date):%Y-%m}"


def _texts(facts: Sequence[Facts], name: str) -> list[str]:
    values = (known.get(name, UNKNOWN) for known in facts)
    return [f"{value:g}" if isinstance(value, float) else str(value).replace("_", " ") for value in values]


def _cells(sample: Sample, names: Sequence[str], min_cell: int, draws: int, *, pool: bool) -> list[Cell]:
    """With `pool`, the groups that cannot be shown apart are shown as one."""
    members = defaultdict(list)
    for row, name in enumerate(names):
        members[name].append(row)
    events = {name: int(sample.labels[rows].sum()) for name, rows in members.items()}

    def small(rows: list[int]) -> bool:
        had = sample.labels[rows].sum()
        return any(0 < part < min_cell for part in (had, len(rows) - had))

    # The totals give away the suppressed groups' sum, so more join them until that sum is not small either.
    hidden = {name for name, rows in members.items() if small(rows)}
    others = sorted(members.keys() - hidden, key=lambda name: (not events[name], len(members[name]), name))
    while small(pooled := [row for name in sorted(hidden) for row in members[name]]) and others:
        hidden.add(others.pop(0))
    order, sizeless = sorted(members, key=_place), any(len(members[name]) < min_cell for name in hidden)
    if pool and hidden and others:
        together = [name for name in order if name in hidden]
        members[name := " + ".join(together)], events[name] = pooled, sum(events[n] for n in together)
        order = [name if n == together[0] else n for n in order if n not in together[1:]]
    return [
        Cell(name, None if sizeless else len(members[name]))
        if name in hidden
        else Cell(name, len(members[name]), events[name], _figures(sample, members[name], draws))
        for name in order
    ]


def _place(name: str) -> tuple[bool, bool, int, str]:
    return name == UNKNOWN, name == OTHER, _ORDER.index(name) if name in _ORDER else len(_ORDER), name


def _figures(sample: Sample, rows: list[int], draws: int) -> list[dict[str, Estimate]]:
    labels, patients = sample.labels[rows], [sample.patients[row] for row in rows]

    def of(risks: np.ndarray, threshold: float) -> dict[str, Estimate]:
        def statistic(drawn: np.ndarray) -> list[float]:
            had, scores = labels[drawn], risks[drawn]
            called = metrics.at_threshold(had, scores, threshold)
            ranked, ratio = metrics.auroc(had, scores), metrics.observed_to_expected(had, scores)
            return [ranked, ratio, called.sensitivity, called.specificity]

        names = ("auroc", "observed_to_expected", "sensitivity", "specificity")
        return estimates(names, statistic, patients, draws)

    return [of(*own) for own in zip(sample.risks[:, rows], sample.thresholds, strict=True)]
