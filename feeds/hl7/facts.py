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
    subject, kind = row.subject, row.meaning.kind
    at = row.at(date_will_do=kind not in ("pain", "fluid"))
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
    """What a correction has in common with the row that it corrects."""
    kind, name, obx = row.meaning.kind, row.meaning.name, row.obx
    if row.subject.operation_id and kind in _ONCE_PER_OPERATION:
        return kind, name
    if kind in _PATIENT_FIELDS:
        # A monitor repeats the weight in every message, each time as if it were new.
        return (kind, row.value, at // DAY) if obx.text(3) in MDC or obx.text(3) in MINDRAY else (kind, at)
    order = row.subject.order.text(3) or row.subject.order.text(2)
    if kind == "lab" and order:
        return row.conversion.numbered(kind, order, obx.text(3), obx.raw(4))
    return row.conversion.numbered(kind, obx.text(3), obx.text(21) or (obx.raw(4), at))


def _body(row: ObxRow) -> his.Body:
    kind, name = row.meaning.kind, row.meaning.name
    if not row.value:
        raise InvalidInput("no-value", "it has no value")
    match kind:
        case "lab":
            return _lab(row)
        case "height" | "weight" | "age":
            field, value = _PATIENT_FIELDS[kind], row.number()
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
    name, value = row.meaning.name, row.number()
    if name in _ARTERIAL and _VENOUS.search(f"{row.subject.specimen.raw(4)} {row.subject.order.raw(15)}"):
        raise InvalidInput("venous", f"the specimen is venous, and {name} is used only from arterial blood")
    if name == "base_deficit":
        name, value = "base_excess", 0 - value
    return his.LabResult(*standard_lab(name, value, row.unit))


def _asa(text: str) -> his.Assessment:
    if assessment := ASA_CLASSES.get(re.sub(r"[\s-]", "", text.lower())):
        return assessment
    raise InvalidInput("bad-value", f"{text[:40]!r} is not an ASA class: 1 to 6 or I to VI, perhaps with E")
