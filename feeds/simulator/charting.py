"""What the hospital's systems say about a case: mostly the truth, some of it late or wrong at first."""

from dataclasses import dataclass, field

from msgspec.structs import replace
from numpy.random import Generator

from ...schemas import his
from ...schemas.record import MINUTE, SECOND
from ...schemas.units import ANALYTES
from .case import SimulatedCase
from .physiology import Charted

BOOKED_BEFORE_MIN = 120
MAX_DELAY = 10 * MINUTE


@dataclass(frozen=True)
class Slot:
    """Where and when an operation takes place."""

    in_room_at: int
    theatre: str
    bay: str
    wrong_theatre: str
    """What is charted by mistake."""

    def at(self, minute: float) -> int:
        """The instant that is `minute` minutes after entering the room, to the nearest second."""
        return self.in_room_at + round(minute * 60) * SECOND


def before_the_operation(rng: Generator, case: SimulatedCase, slot: Slot) -> list[Charted]:
    """What is charted beforehand: the booking, the patient, any blood results and the assessment."""
    procedure = case.procedure
    booking = his.Booking(
        procedure=procedure.name,
        classes=(procedure.kind,),
        location=slot.theatre,
        scheduled_at=slot.in_room_at,
        team=procedure.kind,
        anaesthesia="regional" if case.regional else "general",
        position=procedure.position,
        approach=procedure.approach,
        incision_grade=_wound_class(case),
        magnitude=procedure.magnitude,
    )
    tested = rng.random() < 0.7 + 0.1 * case.magnitude or case.asa > 2
    labs = [his.LabResult(name, value, ANALYTES[name].unit) for name, value in case.labs.items() if tested]
    return [
        Charted(-BOOKED_BEFORE_MIN, booking),
        Charted(-BOOKED_BEFORE_MIN, his.PatientFacts(case.age, case.sex, case.height_cm, case.weight_kg)),
        *(Charted(-60, lab) for lab in labs),
        Charted(-40, his.Assessment(case.asa, case.urgency, case.comorbidities)),
    ]


def _wound_class(case: SimulatedCase) -> int:
    """Clean (1), unless the gut is opened: then clean-contaminated (2), or in an emergency contaminated."""
    if case.procedure.kind != "gastrointestinal":
        return 1
    return 3 if case.emergency else 2


def milestones(case: SimulatedCase, slot: Slot) -> list[Charted]:
    """Every milestone at its true time. Those of entering the theatre and recovery name the place."""
    minutes: dict[his.Step, float] = {his.Step.IN_ROOM: 0}
    for name, minute in case.timetable._asdict().items():
        minutes[his.Step[name.upper()]] = minute
    places = {his.Step.IN_ROOM: slot.theatre, his.Step.IN_RECOVERY: slot.bay}
    return [Charted(minute, his.Milestone(step, places.get(step))) for step, minute in minutes.items()]


@dataclass
class Clerk:
    """Turns one operation's facts into HIS events, with the delays and mistakes of real charting.

    Once every event has arrived, the chart is true: each mistake is put right within `MAX_DELAY`.
    """

    rng: Generator
    operation_id: str
    patient_id: str
    slot: Slot
    events: list[his.HisEvent] = field(default_factory=list)
    _fact_count: int = 0

    def chart(self, facts: list[Charted], late_share: float = 0, correction_share: float = 0) -> None:
        """Add the facts to `events`. The shares are each one's chances of being late, and wrong at first."""
        draws = self.rng.random((len(facts), 3)).tolist()
        for (minute, body), (late, wrong, wait) in zip(facts, draws, strict=True):
            self._fact_count += 1
            event = his.HisEvent.of(
                body,
                f"{self.operation_id}-{self._fact_count:03}",
                self.slot.at(minute),
                operation_id=self.operation_id,
                patient_id=self.patient_id,
            )
            later = event.occurred_at + MINUTE + round(wait * (MAX_DELAY - MINUTE) / SECOND) * SECOND
            if wrong < correction_share:
                self.events += self._mistaken(event, later, first_kind=wrong < correction_share / 2)
            elif late < late_share:
                self.events.append(replace(event, recorded_at=later))
            else:
                self.events.append(event)

    def _mistaken(self, event: his.HisEvent, noticed_at: int, *, first_kind: bool) -> list[his.HisEvent]:
        """The event charted wrongly, and then put right. `first_kind` chooses where two mistakes fit."""
        correction = replace(event, recorded_at=noticed_at, revision=1)
        if event.dose and first_kind:
            doubled = replace(event, dose=replace(event.dose, amount=2 * event.dose.amount))
            return [doubled, correction]
        if event.dose or event.fluid:
            duplicate = replace(event, event_id=f"{event.event_id}-twice")
            withdrawal = replace(
                correction, event_id=duplicate.event_id, dose=None, fluid=None, withdrawal=his.Withdrawal()
            )
            return [event, duplicate, withdrawal]
        if event.milestone and event.milestone.step is his.Step.IN_ROOM and first_kind:
            misplaced = replace(event, milestone=his.Milestone(his.Step.IN_ROOM, self.slot.wrong_theatre))
            return [misplaced, correction]
        too_early = replace(event, occurred_at=event.occurred_at - 3 * MINUTE, recorded_at=event.occurred_at)
        return [too_early, correction]
