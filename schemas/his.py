"""What the hospital information system sends. No field holds a name or an address."""

from enum import auto
from operator import attrgetter
from typing import Annotated, Any, get_args, get_type_hints

from .record import Instant, Record, Symbols, doc


class Sex(Symbols):
    """The patient's sex, as the hospital records it."""

    UNKNOWN = auto()
    FEMALE = auto()
    MALE = auto()
    OTHER = auto()


class Urgency(Symbols):
    """How soon the operation is needed. URGENT and IMMEDIATE count as an emergency."""

    UNKNOWN = auto()
    ELECTIVE = auto()
    EXPEDITED = auto()
    URGENT = auto()
    IMMEDIATE = auto()


class Step(Symbols):
    """The milestones of an operation, in their usual order. `timeline` maps each to a phase."""

    UNKNOWN = auto()
    IN_ROOM = auto()
    INDUCTION = auto()
    INCISION = auto()
    CLOSURE = auto()
    AWAKE = auto()
    OUT_OF_ROOM = auto()
    IN_RECOVERY = auto()
    OUT_OF_RECOVERY = auto()


class FluidKind(Symbols):
    """What a volume is of. BLOOD_LOSS and URINE are lost, and the others are given."""

    UNKNOWN = auto()
    CRYSTALLOID = auto()
    COLLOID = auto()
    RED_CELLS = auto()
    PLASMA = auto()
    PLATELETS = auto()
    BLOOD_LOSS = auto()
    URINE = auto()


class Body(Record, frozen=True):
    """What an event says. Each subclass is a kind, with a field in `HisEvent` and a row in `kinds`."""


class PatientFacts(Body, frozen=True):
    """The patient. A later event replaces only the fields that it sets."""

    age_years: float | None = None
    sex: Sex = Sex.UNKNOWN
    height_cm: float | None = None
    weight_kg: float | None = None


class Booking(Body, frozen=True):
    """The planned operation."""

    procedure: Annotated[str | None, doc("Its name or code, for display and selection.")] = None
    classes: Annotated[tuple[str, ...], doc("Procedure classes, such as thoracic or vascular.")] = ()
    location: Annotated[str | None, doc("The planned theatre.")] = None
    scheduled_at: Instant | None = None
    team: Annotated[str | None, doc("A code for the team or department, never a person's name.")] = None
    anaesthesia: Annotated[str | None, doc("general, regional, sedation or local.")] = None
    position: str | None = None
    approach: Annotated[str | None, doc("Such as open or laparoscopic.")] = None
    incision_grade: Annotated[int | None, doc("Wound class, 1 (clean) to 4 (dirty).")] = None
    magnitude: Annotated[str | None, doc("minor, intermediate, major or complex.")] = None


class Assessment(Body, frozen=True):
    """The pre-operative assessment. What is left out is unknown, which is not the same as absent."""

    asa: Annotated[int | None, doc("ASA physical status, 1 to 6.")] = None
    urgency: Urgency = Urgency.UNKNOWN
    comorbidities: Annotated[dict[str, bool], doc("Present or absent, such as heart_failure.")] = {}
    measures: Annotated[dict[str, float], doc("Other numeric factors, such as rcri.")] = {}
    grades: Annotated[dict[str, str], doc("Other graded factors, such as functional_status.")] = {}


class LabResult(Body, frozen=True):
    """One result. The event occurs when the specimen is taken and is recorded when the result is known."""

    analyte: Annotated[str, doc("Such as albumin or creatinine.")]
    value: float
    unit: str


class DrugDose(Body, frozen=True):
    """A dose that was given, never an order. Send an infusion as the amount given since the last event."""

    drug: Annotated[str, doc("The generic name.")]
    amount: float
    unit: str
    route: Annotated[str | None, doc("iv if left out.")] = None


class Fluid(Body, frozen=True):
    """A volume given or lost since the last such event."""

    kind: FluidKind
    volume_ml: float


class Milestone(Body, frozen=True):
    """A step that actually happened."""

    step: Step
    location: Annotated[str | None, doc("The theatre or bay, for IN_ROOM and IN_RECOVERY.")] = None


class PainScore(Body, frozen=True):
    """The patient's own rating."""

    score: Annotated[float, doc("0 to 10.")]


class IcuStay(Body, frozen=True):
    """Intensive care after the operation, sent when the stay ends. Zero hours says that there was none."""

    hours: float


class Discharge(Body, frozen=True):
    """The end of the hospital stay."""

    alive: bool = True


class Death(Body, frozen=True):
    """The patient died at the event's time."""

    in_hospital: bool | None = None


class FollowUp(Body, frozen=True):
    """The patient was known to be alive at the event's time."""


class Cancellation(Body, frozen=True):
    """The operation will not happen, or was abandoned."""


class PatientMerge(Body, frozen=True):
    """Another id turned out to be the event's patient."""

    former_patient_id: str


class Withdrawal(Body, frozen=True):
    """The event with this id was a mistake. Send it with a higher revision."""


class HisEvent(Record, frozen=True):
    """One fact: set exactly one of the fields from `patient` on. To correct it, send its id again with a
    higher revision."""

    # Kinds are optional fields, not a union, because a new union branch would break old readers.
    event_id: Annotated[str, doc("Stable across retries and corrections of this fact.")]
    occurred_at: Annotated[Instant, doc("When it happened.")]
    operation_id: Annotated[str | None, doc("Without it, the event goes to the patient's operations.")] = None
    patient_id: Annotated[str | None, doc("Replaced by a keyed hash before it is journalled.")] = None
    recorded_at: Annotated[Instant | None, doc("When it was charted, if that was later.")] = None
    revision: Annotated[int, doc("The highest revision of an id holds, in any order of arrival.")] = 0
    patient: PatientFacts | None = None
    booking: Booking | None = None
    assessment: Assessment | None = None
    lab: LabResult | None = None
    dose: DrugDose | None = None
    fluid: Fluid | None = None
    milestone: Milestone | None = None
    pain: PainScore | None = None
    icu_stay: IcuStay | None = None
    discharge: Discharge | None = None
    death: Death | None = None
    follow_up: FollowUp | None = None
    cancellation: Cancellation | None = None
    merge: PatientMerge | None = None
    withdrawal: Withdrawal | None = None

    @classmethod
    def of(cls, body: Body, event_id: str, occurred_at: int, **envelope: Any) -> "HisEvent":
        """An event with `body` in the field of its kind."""
        envelope[BODY_FIELDS[type(body)]] = body
        return cls(event_id, occurred_at, **envelope)

    @property
    def bodies(self) -> list[Body]:
        """Every body that is set. An event that has yet to be checked may have none, or several."""
        return list(filter(None, _body_fields(self)))

    @property
    def body(self) -> Body:
        """What it says. An event that has been checked has exactly one."""
        first: Body = next(filter(None, _body_fields(self)))
        return first

    @property
    def known_at(self) -> int:
        """When it was charted."""
        return self.occurred_at if self.recorded_at is None else self.recorded_at


BODY_FIELDS: dict[type[Body], str] = {
    body: name
    for name, hint in get_type_hints(HisEvent).items()
    for body in get_args(hint)
    if issubclass(body, Body)
}
"""The field of `HisEvent` that holds each kind of body."""
_body_fields = attrgetter(*BODY_FIELDS.values())
