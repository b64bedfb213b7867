"""Published pre-operative scores for death within 30 days. An item that is missing adds nothing."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ...models.inputs import Facts, FactValue

Item = Callable[[FactValue], float]

MOST_ITEMS_ABSENT = 2

_SORT_SPECIALTIES = {
    "gastrointestinal", "colorectal", "stomach", "hepatic", "biliary_pancreas", "hepatobiliary",
    "thoracic", "thoracic_surgery", "vascular",
}  # fmt: skip


class Score(NamedTuple):
    """A published score: for each fact that it reads, the points that a value earns."""

    items: Mapping[str, Item]
    intercept: float | None
    """Given if the total is published as log-odds. Points alone have to be calibrated."""

    def total(self, facts: Facts) -> float:
        """One operation's points, plus the intercept if there is one."""
        points = sum(item(facts[name]) for name, item in self.items.items() if name in facts)
        return (self.intercept or 0) + points

    def absent(self, operations: Sequence[Facts]) -> list[str]:
        """The items that no operation has."""
        return [name for name in self.items if not any(name in facts for facts in operations)]


def _bands(cuts: Sequence[float], points: Sequence[float]) -> Item:
    """An item that scores a number by its band. Each cut begins the next band."""
    return lambda value: points[bisect_right(cuts, value)] if isinstance(value, float) else 0


def _levels(**points: float) -> Item:
    """An item that scores the levels named, and gives nothing for any other."""
    return lambda value: points.get(str(value), 0)


def _present(points: float) -> Item:
    """An item that scores a flag when it is set."""
    return _bands([1], [0, points])


def _any_of(classes: set[str], points: float) -> Item:
    """An item that scores a set of classes when it holds any of these."""
    return lambda value: points if isinstance(value, frozenset) and value & classes else 0.0


SORT = Score(
    {
        "asa": _bands([3, 4, 5], [0, 1.411, 2.388, 4.081]),
        "urgency": _levels(expedited=1.236, urgent=1.657, immediate=2.452),
        "classes": _any_of(_SORT_SPECIALTIES, 0.712),
        "magnitude": _levels(complex=0.381),
        "has:cancer": _present(0.667),
        "age_years": _bands([65, 80], [0, 0.777, 1.591]),
    },
    intercept=-7.366,
)
"""Protopapa et al., British Journal of Surgery 2014."""

CARES = Score(
    {
        "age_years": _bands([30, 50, 75, 85], [0, 4, 7, 8, 10]),
        "magnitude": _levels(intermediate=5, major=5, complex=5),
        "grade:anaemia": _levels(mild=2, moderate=5, severe=5),
        "lab:rdw": _bands([15.75], [0, 3]),
        "has:ischaemic_heart_disease": _present(3),
        "asa": _bands([3, 4], [0, 7, 11]),
        "emergency": _present(5),
        "sex": _levels(male=2),
        "has:heart_failure": _present(2),
    },
    intercept=None,
)
"""Chan et al., BMJ Open 2018."""


def applicable(operations: Sequence[Facts]) -> dict[str, Score]:
    """The scores that the data have enough items for, each by a name that says which items they lack."""
    found = {}
    for name, score in (("SORT", SORT), ("CARES score", CARES)):
        absent = score.absent(operations)
        if len(absent) <= MOST_ITEMS_ABSENT:
            title = f"{name} (without {', '.join(absent)})" if absent else name
            found[title] = score
    return found
