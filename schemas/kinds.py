"""The kinds of HIS event: how each is checked, what it puts on the chart, and which operations it reaches.

`KINDS` has one row for each subclass of `his.Body`. The checks, the matcher, the engine and the importers all
read it, so a kind is never accepted by one of them and unknown to another.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from msgspec import Struct

from . import his
from .record import InvalidInput
from .units import (
    ANALYTES,
    MORPHINE_EQUIVALENTS,
    OTHER_CHANNEL_LIMITS,
    PATIENT_LIMITS,
    plain_name,
    standard_dose,
    standard_lab,
    standard_route,
    within,
)

B = TypeVar("B", bound=his.Body)

BOOKING_TEXTS = ("procedure", "team", "anaesthesia", "position", "approach", "magnitude")
"""The free-text fields of a booking that a model may read."""


class Reach(Enum):
    """Which of a patient's operations take an event that names none. `event_routing` applies these."""

    NONE = auto()
    ALL = auto()
    NOT_LONG_OVER = auto()
    """Each that had not ended more than a day earlier."""
    AHEAD = auto()
    """Each that had not ended, from 30 days before its first event."""
    NEXT = auto()
    """The first of those that is not cancelled. If they all are, the first, which may yet be rebooked."""
    UNDER_WAY = auto()
    """The latest that had begun, if it had not ended."""
    UNDER_WAY_OR_JUST_OVER = auto()
    """The same, and for a day after."""
    LATEST_BEGUN = auto()
    ALL_BEGUN = auto()
    """Never one that is only booked."""
    DUE_THAT_DAY = auto()
    """The one that is due within a day. Among several, the one under way."""


class Stated(Struct, frozen=True, gc=False):
    """A fact that holds until a later event states it again. None and `unknown` say nothing."""

    name: str
    value: float | str | frozenset[str] | None


class Measured(Struct, frozen=True, gc=False):
    """A point of a series, whose latest value is also a fact."""

    name: str
    value: float


class Added(Struct, frozen=True, gc=False):
    """An amount that joins a running total, which is both a series and a fact."""

    name: str
    amount: float


ChartEntry = Stated | Measured | Added


@dataclass(frozen=True, kw_only=True)
class Kind(Generic[B]):
    """All that differs from one kind of HIS event to another."""

    body: type[B]
    check: Callable[[B], B]
    """Returns the body in standard names and units, or raises `InvalidInput`."""
    chart: Callable[[B], Iterable[ChartEntry]] | None
    """What models see of it, under the names that `models.inputs` lists. None if it is never an input."""
    reach: Reach
    timeless: bool = False
    """It is an input even when it is charted after the horizon."""
    care: bool = False
    """It shows that an operation has begun, where no milestone says so."""
    follow_up: bool = False
    """It makes labels, and may come long after the operation's state is freed."""


def _as_sent(body: B) -> B:
    """The check of a kind that has no value that could be wrong."""
    return body


def _check_patient(patient: his.PatientFacts) -> his.PatientFacts:
    for name, (low, high) in PATIENT_LIMITS.items():
        value = getattr(patient, name)
        if value is not None:
            within(name, value, low, high)
    return patient


def _chart_patient(patient: his.PatientFacts) -> Iterator[ChartEntry]:
    for name in ("age_years", "height_cm", "weight_kg", "sex"):
        yield Stated(name, getattr(patient, name))


def _check_booking(booking: his.Booking) -> his.Booking:
    if booking.incision_grade is not None:
        within("incision_grade", booking.incision_grade, 1, 4)
    return booking


def _chart_booking(booking: his.Booking) -> Iterator[ChartEntry]:
    for name in ("incision_grade", *BOOKING_TEXTS):
        yield Stated(name, getattr(booking, name))
    if booking.classes:
        yield Stated("classes", frozenset(map(plain_name, booking.classes)))


def _check_assessment(assessment: his.Assessment) -> his.Assessment:
    if assessment.asa is not None:
        within("asa", assessment.asa, 1, 6)
    for name, measure in assessment.measures.items():
        within(name, measure, *OTHER_CHANNEL_LIMITS)
    return assessment


def _chart_assessment(assessment: his.Assessment) -> Iterator[ChartEntry]:
    yield Stated("asa", assessment.asa)
    yield Stated("urgency", assessment.urgency)
    if assessment.urgency is not his.Urgency.UNKNOWN:
        yield Stated("emergency", assessment.urgency in (his.Urgency.URGENT, his.Urgency.IMMEDIATE))
    for name, present in assessment.comorbidities.items():
        yield Stated(f"has:{plain_name(name)}", present)
    for name, measure in assessment.measures.items():
        yield Stated(f"measure:{plain_name(name)}", measure)
    for name, grade in assessment.grades.items():
        yield Stated(f"grade:{plain_name(name)}", grade)


def _check_lab(lab: his.LabResult) -> his.LabResult:
    analyte, value, unit = standard_lab(lab.analyte, lab.value, lab.unit)
    return his.LabResult(analyte, value, unit)


def _chart_lab(lab: his.LabResult) -> Iterator[ChartEntry]:
    # An unlisted analyte has no standard unit, so each unit is an input of its own.
    unit = "" if lab.analyte in ANALYTES else f"[{lab.unit}]"
    yield Measured(f"lab:{lab.analyte}{unit}", lab.value)


def _check_dose(dose: his.DrugDose) -> his.DrugDose:
    drug, amount, unit = standard_dose(dose.drug, dose.amount, dose.unit)
    return his.DrugDose(drug, amount, unit, standard_route(dose.route))


def _chart_dose(dose: his.DrugDose) -> Iterator[ChartEntry]:
    """Add to the drug's own total and, for an intravenous opioid, to the total in morphine equivalents."""
    unit = "" if dose.unit == "mg" else f"[{dose.unit}]"
    yield Added(f"dose:{dose.drug}{unit}", dose.amount)
    if dose.drug in MORPHINE_EQUIVALENTS and dose.route in (None, "iv"):
        yield Added("dose:opioid", dose.amount * MORPHINE_EQUIVALENTS[dose.drug])


def _check_fluid(fluid: his.Fluid) -> his.Fluid:
    if fluid.kind is his.FluidKind.UNKNOWN:
        raise InvalidInput("bad-event", "the fluid is of an unknown kind")
    within("volume_ml", fluid.volume_ml, 0, 100_000)
    return fluid


def _chart_fluid(fluid: his.Fluid) -> Iterator[ChartEntry]:
    yield Added(f"fluid:{fluid.kind.lower()}", fluid.volume_ml)


def _check_milestone(milestone: his.Milestone) -> his.Milestone:
    if milestone.step is his.Step.UNKNOWN:
        raise InvalidInput("bad-event", "the milestone is of an unknown kind")
    return milestone


def _chart_milestone(_: his.Milestone) -> Iterable[ChartEntry]:
    """Chart nothing: a milestone only moves the chart's time on.

    Models see it as the phase, which the timeline works out.
    """
    return ()


def _check_pain(pain: his.PainScore) -> his.PainScore:
    within("pain score", pain.score, 0, 10)
    return pain


def _check_icu_stay(stay: his.IcuStay) -> his.IcuStay:
    within("ICU hours", stay.hours, 0, 50_000)
    return stay


_ROWS: tuple[Kind[Any], ...] = (
    Kind(
        body=his.PatientFacts,
        check=_check_patient,
        chart=_chart_patient,
        reach=Reach.NOT_LONG_OVER,
        timeless=True,
    ),
    Kind(body=his.Booking, check=_check_booking, chart=_chart_booking, reach=Reach.NONE),
    Kind(body=his.Assessment, check=_check_assessment, chart=_chart_assessment, reach=Reach.NEXT),
    Kind(body=his.LabResult, check=_check_lab, chart=_chart_lab, reach=Reach.AHEAD),
    Kind(body=his.DrugDose, check=_check_dose, chart=_chart_dose, reach=Reach.UNDER_WAY, care=True),
    Kind(body=his.Fluid, check=_check_fluid, chart=_chart_fluid, reach=Reach.UNDER_WAY, care=True),
    Kind(body=his.Milestone, check=_check_milestone, chart=_chart_milestone, reach=Reach.DUE_THAT_DAY),
    Kind(
        body=his.PainScore,
        check=_check_pain,
        chart=None,
        reach=Reach.UNDER_WAY_OR_JUST_OVER,
        care=True,
        follow_up=True,
    ),
    Kind(body=his.IcuStay, check=_check_icu_stay, chart=None, reach=Reach.LATEST_BEGUN, follow_up=True),
    Kind(body=his.Discharge, check=_as_sent, chart=None, reach=Reach.ALL_BEGUN, follow_up=True),
    Kind(body=his.Death, check=_as_sent, chart=None, reach=Reach.ALL_BEGUN, follow_up=True),
    Kind(body=his.FollowUp, check=_as_sent, chart=None, reach=Reach.ALL_BEGUN, follow_up=True),
    Kind(body=his.Cancellation, check=_as_sent, chart=None, reach=Reach.NONE),
    Kind(body=his.PatientMerge, check=_as_sent, chart=None, reach=Reach.ALL, follow_up=True),
    Kind(body=his.Withdrawal, check=_as_sent, chart=None, reach=Reach.NONE),
)
KINDS: dict[type[his.Body], Kind[Any]] = {kind.body: kind for kind in _ROWS}


def kind_of(event: his.HisEvent) -> Kind[Any]:
    """The row for what a checked event says."""
    return KINDS[type(event.body)]
