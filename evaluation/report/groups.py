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
UNKNOWN = "not recorded"
OTHER = "all others"
_AGES = (18, 45, 65, 80)
_AGE_BANDS = ("under 18", "18 to 44", "45 to 64", "65 to 79", "80 and over")
_ORDER = (*_AGE_BANDS, *(urgency.lower() for urgency in Urgency))


class Cell(msgspec.Struct):
    """One group of operations, and how each contender did in it.

    A suppressed cell has no events or figures, and no size either if any such size is small.
    """

    name: str
    operations: int | None
    events: int | None = None
    figures: list[dict[str, Estimate]] = []
    """For each contender: `auroc`, `observed_to_expected`, `sensitivity` and `specificity`."""


class Month(msgspec.Struct):
    """One calendar month's cell, and how complete its labels are."""

    cell: Cell
    label_coverage: float | None
    """The share of scored operations whose outcome is known."""


def subgroups(sample: Sample, min_cell: int, draws: int) -> dict[str, list[Cell]]:
    """The cells for each way of grouping: age, sex, ASA, urgency and procedure.

    A way of grouping is left out if it puts everyone in one group.
    """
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
    """A cell for each month in UTC, in order. There are none if the operations have no dates."""
    scored = Counter(_month(subject.date) for subject in sample.scored)
    if set(scored) == {UNKNOWN}:
        return []
    names = [_month(subject.date) for subject in sample.judged]
    cells = {cell.name: cell for cell in _cells(sample, names, min_cell, draws, pool=False)}
    labelled = Counter(names)
    found = []
    for name, count in sorted(scored.items()):
        cell = cells.get(name, Cell(name, operations=0, events=0))
        label_coverage = labelled[name] / count if count >= min_cell else None
        found.append(Month(cell, label_coverage))
    return found


def _month(date: int | None) -> str:
    return UNKNOWN if date is None else f"{as_datetime(date):%Y-%m}"


def _texts(facts: Sequence[Facts], name: str) -> list[str]:
    """Each operation's value of one fact, as the name of a group."""
    values = (known.get(name, UNKNOWN) for known in facts)
    return [f"{value:g}" if isinstance(value, float) else str(value).replace("_", " ") for value in values]


def _cells(sample: Sample, names: Sequence[str], min_cell: int, draws: int, *, pool: bool) -> list[Cell]:
    """A cell for each group, where `names` gives the group of each judged operation.

    With `pool`, the groups that cannot be shown apart are shown as one.
    """
    members = defaultdict(list)
    for row, name in enumerate(names):
        members[name].append(row)
    events = {name: int(sample.labels[rows].sum()) for name, rows in members.items()}

    def small(rows: list[int]) -> bool:
        """Whether some of these operations, but too few, had the outcome or did not."""
        with_outcome = sample.labels[rows].sum()
        return any(0 < part < min_cell for part in (with_outcome, len(rows) - with_outcome))

    def rows_of(groups: set[str]) -> list[int]:
        return [row for name in sorted(groups) for row in members[name]]

    # The totals give away the suppressed groups' sum, so more join them until that sum is not small either.
    hidden = {name for name, rows in members.items() if small(rows)}
    others = sorted(members.keys() - hidden, key=lambda name: (not events[name], len(members[name]), name))
    while others and small(rows_of(hidden)):
        hidden.add(others.pop(0))
    hide_sizes = any(len(members[name]) < min_cell for name in hidden)

    order = sorted(members, key=_place)
    if pool and hidden and others:
        together = [name for name in order if name in hidden]
        pooled = " + ".join(together)
        members[pooled] = rows_of(hidden)
        events[pooled] = sum(events[name] for name in together)
        order = [pooled if name == together[0] else name for name in order if name not in together[1:]]

    cells = []
    for name in order:
        rows = members[name]
        if name in hidden:
            cells.append(Cell(name, None if hide_sizes else len(rows)))
        else:
            cells.append(Cell(name, len(rows), events[name], _figures(sample, rows, draws)))
    return cells


def _place(name: str) -> tuple[bool, bool, int, str]:
    """A sort key: groups in their natural order or else by name, then `OTHER`, and `UNKNOWN` last."""
    rank = _ORDER.index(name) if name in _ORDER else len(_ORDER)
    return name == UNKNOWN, name == OTHER, rank, name


def _figures(sample: Sample, rows: list[int], draws: int) -> list[dict[str, Estimate]]:
    """Each contender's figures on these rows of the judged operations."""
    labels = sample.labels[rows]
    patients = [sample.patients[row] for row in rows]

    def of_contender(risks: np.ndarray, threshold: float) -> dict[str, Estimate]:
        def statistic(drawn: np.ndarray) -> list[float]:
            outcomes = labels[drawn]
            scores = risks[drawn]
            called = metrics.at_threshold(outcomes, scores, threshold)
            auroc = metrics.auroc(outcomes, scores)
            ratio = metrics.observed_to_expected(outcomes, scores)
            return [auroc, ratio, called.sensitivity, called.specificity]

        names = ("auroc", "observed_to_expected", "sensitivity", "specificity")
        return estimates(names, statistic, patients, draws)

    return [
        of_contender(risks, threshold)
        for risks, threshold in zip(sample.risks[:, rows], sample.thresholds, strict=True)
    ]
