"""OBX rows that are not vitals: laboratory results and flowsheet entries."""

import re

from ...schemas import his
from ...schemas.record import DAY, InvalidInput
from ...schemas.units import plain_name, standard_lab
from ..clinical_spellings import ASA_CLASSES, YES_OR_NO
from ..measures import converted
from .codes import MDC, MINDRAY
from .rows import WITHDRAWN, ObxRow

_PATIENT_FIELDS = {"height": "height_cm", "weight": "weight_kg", "age": "age_years"}
_ONCE_PER_OPERATION = frozenset({*_PATIENT_FIELDS, "asa", "urgency", "has", "measure", "grade", "booking"})
_ARTERIAL = frozenset({"pco2", "po2", "ph", "sao2", "base_excess", "base_deficit"})
_VENOUS = re.compile(r"\b(BLDV|BLDMV|MBLD|122555007)\b|\bvenous", re.IGNORECASE)


def read_fact(row: ObxRow) -> None:
    """Add the event that this row gives, or a withdrawal if it takes an earlier row back."""
    subject = row.subject
    at = row.at(date_will_do=row.meaning.kind not in ("pain", "fluid"))
    key = _key(row, at)

    def add(body: his.Body) -> None:
        row.conversion.add(body, key, at, subject.patient_id, subject.operation_id, row.status)

    if row.status in WITHDRAWN:
        return add(his.Withdrawal())
    try:
        return add(_body(row))
    except InvalidInput:
        if row.status == "C":  # what it corrects is wrong, even if the correction is of no use
            add(his.Withdrawal())
        raise


def _key(row: ObxRow, at: int) -> tuple[object, ...]:
    """The fact's identity, which is what a correction has in common with the row that it corrects."""
    kind = row.meaning.kind
    obx = row.obx
    if row.subject.operation_id and kind in _ONCE_PER_OPERATION:
        return kind, row.meaning.name
    if kind in _PATIENT_FIELDS:
        # A monitor repeats the weight in every message, each time as if it were new.
        from_monitor = obx.text(3) in MDC or obx.text(3) in MINDRAY
        return (kind, row.value, at // DAY) if from_monitor else (kind, at)
    order = row.subject.order.text(3) or row.subject.order.text(2)
    if kind == "lab" and order:
        return row.conversion.numbered(kind, order, obx.text(3), obx.raw(4))
    return row.conversion.numbered(kind, obx.text(3), obx.text(21) or (obx.raw(4), at))


def _body(row: ObxRow) -> his.Body:
    """What the row says, as the body of an event. A value that does not suit its kind is refused."""
    kind = row.meaning.kind
    name = row.meaning.name
    if not row.value:
        raise InvalidInput("no-value", "it has no value")
    match kind:
        case "lab":
            return _lab(row)
        case "height" | "weight" | "age":
            field = _PATIENT_FIELDS[kind]
            value = row.number()
            if value < 0 or (value == 0 and kind != "age"):
                raise InvalidInput("no-value", f"{row.value} stands for no reading")
            return his.PatientFacts(**{field: converted(field, value, row.unit)})  # type: ignore[arg-type]
        case "asa":
            return _asa(row.value)
        case "urgency" if row.value.upper() in his.Urgency.__members__:
            return his.Assessment(urgency=his.Urgency[row.value.upper()])
        case "has" if row.value.lower() in YES_OR_NO:
            return his.Assessment(comorbidities={name: YES_OR_NO[row.value.lower()]})
        case "measure":
            return his.Assessment(measures={name: row.number()})
        case "grade":
            return his.Assessment(grades={name: plain_name(row.value)})
        case "pain":
            return his.PainScore(row.number(row.value.removesuffix("/10")))
        case "fluid":
            return his.Fluid(his.FluidKind[name.upper()], converted("volume_ml", row.number(), row.unit))
        case "icu_hours":
            return his.IcuStay(row.number())
        case "follow_up" if YES_OR_NO.get(row.value.lower()):
            return his.FollowUp()
        case "booking" if not row.subject.operation_id:
            raise InvalidInput("no-operation", "a booking's details need an SIU, which names the case")
        case "booking" if name == "classes":
            return his.Booking(classes=tuple(text for text, *_ in row.obx.repeats(5, 1)))
        case "booking" if name != "incision_grade":
            return his.Booking(**{name: row.value})  # type: ignore[arg-type]
        case "booking" if row.value in ("1", "2", "3", "4"):
            return his.Booking(incision_grade=int(row.value))
    raise InvalidInput("bad-value", f"{row.value[:40]!r} is not a value of {kind}")


def _lab(row: ObxRow) -> his.LabResult:
    """The result in its standard unit. A base deficit becomes a base excess; a venous gas is refused."""
    name = row.meaning.name
    value = row.number()
    if name in _ARTERIAL and _VENOUS.search(f"{row.subject.specimen.raw(4)} {row.subject.order.raw(15)}"):
        raise InvalidInput("venous", f"the specimen is venous, and {name} is used only from arterial blood")
    if name == "base_deficit":
        name = "base_excess"
        value = 0 - value  # negation would turn 0 into -0.0
    analyte, value, unit = standard_lab(name, value, row.unit)
    return his.LabResult(analyte, value, unit)


def _asa(text: str) -> his.Assessment:
    """The assessment that an ASA class such as `3` or `III-E` stands for."""
    assessment = ASA_CLASSES.get(re.sub(r"[\s-]", "", text.lower()))
    if assessment:
        return assessment
    raise InvalidInput("bad-value", f"{text[:40]!r} is not an ASA class: 1 to 6 or I to VI, perhaps with E")
