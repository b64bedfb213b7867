"""An operation's HIS events, and the facts that follow from them in any order of arrival."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

import msgspec

from ...models.inputs import FactValue
from ...schemas import his
from ...schemas.timeline import PHASE_AFTER, RANK, Phase
from ...schemas.units import ANALYTES, MORPHINE_EQUIVALENTS, plain_name
from .derived import derived

NEVER = 2**62

FOLLOW_UP = (his.PainScore, his.IcuStay, his.Discharge, his.Death, his.FollowUp, his.PatientMerge)
"""These make labels, never inputs, and may come long after an operation's state is freed."""

_BOOKING_TEXTS = ("procedure", "team", "anaesthesia", "position", "approach", "magnitude")

Series = tuple[list[int], list[float]]


chronological = attrgetter("occurred_at", "event_id")


def goes_ahead(event: his.HisEvent) -> bool:
    """Whether it undoes an earlier cancellation."""
    return bool(event.booking or (event.milestone and event.milestone.step is his.Step.IN_ROOM))


def last_scored_phase(outcome: str) -> Phase:
    return Phase.AWAKE if outcome == "pain" else Phase.RECOVERY


def supersedes(new: his.HisEvent, old: his.HisEvent) -> bool:
    """The higher revision holds. The rest of the comparison only makes a tie fall the same way every time."""

    def rank(event: his.HisEvent) -> tuple[int, bool, int, bytes]:
        return event.revision, event.withdrawal is not None, event.known_at, msgspec.msgpack.encode(event)

    return rank(new) > rank(old)


def standing(events: Iterable[his.HisEvent]) -> list[his.HisEvent]:
    """The events that hold after corrections and withdrawals, in the order that they happened."""
    latest: dict[str, his.HisEvent] = {}
    for event in events:
        if event.event_id not in latest or supersedes(event, latest[event.event_id]):
            latest[event.event_id] = event
    held = (event for event in latest.values() if event.withdrawal is None)
    return sorted(held, key=chronological)


@dataclass(slots=True)
class Course:
    """How far the operation has come."""

    phase: Phase = Phase.BOOKED
    patient_id: str | None = None
    location: str | None = None
    reached_at: dict[Phase, int] = field(default_factory=dict)
    in_room_at: int | None = None

    @classmethod
    def of(cls, events: Iterable[his.HisEvent]) -> "Course":
        """`events` as `standing` gives them."""
        course, planned, cancelled_at = cls(), None, None
        for event in events:
            course.patient_id = event.patient_id or course.patient_id
            phase = Phase.BOOKED
            if cancelled_at is not None and event.occurred_at > cancelled_at and goes_ahead(event):
                cancelled_at = None
            if event.booking:
                planned = event.booking.location or planned
            elif event.milestone:
                phase = PHASE_AFTER[event.milestone.step]
                course.reached_at.setdefault(phase, event.occurred_at)
                course.location = event.milestone.location or course.location
                if event.milestone.step is his.Step.IN_ROOM and course.in_room_at is None:
                    course.in_room_at = event.occurred_at
            elif event.discharge or event.death:
                phase = Phase.CLOSED
            elif event.cancellation:
                cancelled_at = event.occurred_at
            course.phase = max(course.phase, phase, key=RANK.__getitem__)
        course.phase = course.phase if cancelled_at is None else Phase.CANCELLED
        course.location = course.location or planned
        return course

    def horizon(self, outcome: str) -> int:
        """Nothing from this time on is an input: what follows waking would give the pain label away."""
        last = RANK[last_scored_phase(outcome)]
        return min((at for phase, at in self.reached_at.items() if RANK[phase] >= last), default=NEVER)


@dataclass(slots=True)
class Chart:
    """The facts up to a horizon, under the names that `models.inputs` lists."""

    facts: dict[str, FactValue] = field(default_factory=dict)
    series: dict[str, Series] = field(default_factory=dict)
    latest_at: int = 0
    _charted: dict[str, FactValue] = field(default_factory=dict)
    _shared: dict[str, Series] = field(default_factory=dict)
    """The series of the chart that this one is being built from, which must not change."""

    @classmethod
    def of(cls, events: Iterable[his.HisEvent], horizon: int = NEVER) -> "Chart":
        """`events` as `standing` gives them."""
        return cls().after(events, horizon)

    def after(self, events: Iterable[his.HisEvent], horizon: int) -> "Chart":
        """A new chart, with events that happened after all of this one's."""
        chart = Chart({}, dict(self.series), self.latest_at, dict(self._charted), self.series)
        for event in events:
            if event.occurred_at <= horizon:
                if chart._take(event):
                    chart.latest_at = event.occurred_at
            elif event.patient:  # age and sex are no less true for being charted late
                chart._take(event)
        chart.facts, chart._shared = derived(chart._charted) | chart._charted, {}
        return chart

    def _take(self, event: his.HisEvent) -> bool:
        at = event.occurred_at
        if lab := event.lab:
            # An unlisted analyte has no standard unit, so each unit is an input of its own.
            name = lab.analyte if lab.analyte in ANALYTES else f"{lab.analyte}[{lab.unit}]"
            self._point(f"lab:{name}", at, lab.value)
        elif dose := event.dose:
            self._add(f"dose:{dose.drug}" + ("" if dose.unit == "mg" else f"[{dose.unit}]"), at, dose.amount)
            if dose.drug in MORPHINE_EQUIVALENTS and dose.route in (None, "iv"):
                self._add("dose:opioid", at, dose.amount * MORPHINE_EQUIVALENTS[dose.drug])
        elif fluid := event.fluid:
            self._add(f"fluid:{fluid.kind.lower()}", at, fluid.volume_ml)
        elif patient := event.patient:
            self._set(age_years=patient.age_years, height_cm=patient.height_cm, weight_kg=patient.weight_kg)
            self._set(sex=patient.sex)
        elif booking := event.booking:
            self._set(incision_grade=booking.incision_grade)
            self._set(**{name: getattr(booking, name) for name in _BOOKING_TEXTS})
            if booking.classes:
                self._charted["classes"] = frozenset(map(plain_name, booking.classes))
        elif assessment := event.assessment:
            self._set(asa=assessment.asa, urgency=assessment.urgency)
            if assessment.urgency is not his.Urgency.UNKNOWN:
                self._set(emergency=assessment.urgency in (his.Urgency.URGENT, his.Urgency.IMMEDIATE))
            named: dict[str, Mapping[str, float | str]] = {
                "has": assessment.comorbidities,
                "measure": assessment.measures,
                "grade": assessment.grades,
            }
            for prefix, values in named.items():
                self._set(**{f"{prefix}:{plain_name(name)}": value for name, value in values.items()})
        else:
            return event.milestone is not None
        return True

    def _set(self, **values: float | str | None) -> None:
        for name, value in values.items():
            if isinstance(value, str):
                if (text := plain_name(value)) not in ("", "unknown"):
                    self._charted[name] = text
            elif value is not None:
                self._charted[name] = float(value)

    def _point(self, name: str, at: int, value: float) -> None:
        times, values = series = self.series.setdefault(name, ([], []))
        if series is self._shared.get(name):
            times, values = self.series[name] = times.copy(), values.copy()
        times.append(at)
        values.append(value)
        self._charted[name] = float(value)

    def _add(self, name: str, at: int, amount: float) -> None:
        self._point(name, at, amount + (self.series[name][1][-1] if name in self.series else 0))
