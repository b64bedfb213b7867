"""RAS: doses that were given. An order is never a dose."""

from typing import NamedTuple

from ...schemas import his
from ...schemas.record import InvalidInput
from ...schemas.units import MORPHINE_EQUIVALENTS, plain_name, standard_route
from ..measures import converted
from .codes import OWN_SYSTEM, meaning_of
from .conversion import Conversion
from .message import ABSENT, Segment
from .values import number, unit_text

_NOT_GIVEN = {"RE": "refused", "NA": "not administered"}  # RXA-20
_UNKNOWN_AMOUNT = 999
_INTRAVENOUS = {"iv", "c38276", "47625008"}  # NCI and SNOMED CT


class _Administration(NamedTuple):
    """The segments that describe one dose."""

    patient: Segment
    order: Segment
    rxa: Segment
    route: Segment = ABSENT


def read_doses(conversion: Conversion) -> None:
    """Read a RAS message. A fault in one dose is noted, and the others are still read."""
    for patient, order, rxa, route in _administrations(conversion.message.segments):
        try:
            _read_dose(conversion, conversion.patient(patient), order, rxa, route)
        except InvalidInput as why:
            conversion.skip(rxa.title(5), why)


def _administrations(segments: list[Segment]) -> list[_Administration]:
    """Each RXA with the patient and order above it, and the route that follows it in that order."""
    patient = ABSENT
    order = ABSENT
    given: list[_Administration] = []
    awaiting_route = 0  # the index of the first dose that the next RXR is for
    for segment in segments:
        if segment.name == "PID":
            patient = segment
            order = ABSENT
        elif segment.name == "ORC":
            order = segment
        elif segment.name == "RXA":
            given.append(_Administration(patient, order, segment))
        elif segment.name == "RXR":
            given[awaiting_route:] = [dose._replace(route=segment) for dose in given[awaiting_route:]]
        if segment.name in ("PID", "ORC", "RXR"):
            awaiting_route = len(given)
    return given


def _read_dose(
    conversion: Conversion, patient_id: str | None, order: Segment, rxa: Segment, route: Segment
) -> None:
    """Add the dose, its correction or its withdrawal, as the action code (RXA-21) says."""
    at = conversion.time(rxa.text(3))
    # Many senders number every dose of an order alike, so the time is part of a dose's identity.
    code = rxa.text(5) or rxa.text(5, 2)
    key = conversion.numbered("dose", order.text(2) or order.text(3), code, rxa.text(2), at)
    action = rxa.text(21).upper()
    not_given = _NOT_GIVEN.get(rxa.text(20).upper())
    if action == "D" or (action == "U" and not_given):
        conversion.add(his.Withdrawal(), key, at, patient_id, status="D")
    elif not_given:
        raise InvalidInput("not-given", f"RXA-20 says that the dose was {not_given}")
    else:
        status = "C" if action == "U" else "F"
        conversion.add(_body(conversion, rxa, route), key, at, patient_id, status=status)


def _body(conversion: Conversion, rxa: Segment, route: Segment) -> his.DrugDose | his.Fluid:
    """What was given: a drug, or a fluid if the site file or the code says so."""
    feed = conversion.feed
    amount, comparator = number(rxa.text(6))
    unit = unit_text(rxa, 7)
    unit = feed.units.get(unit, unit)
    if comparator or (amount == _UNKNOWN_AMOUNT and not unit):
        raise InvalidInput("bad-value", "the amount that was given is not known")
    if amount == 0:
        raise InvalidInput("not-given", "the amount is zero")
    code = rxa.text(5)
    label = rxa.text(5, 2)
    drug = code if rxa.text(5, 3) == OWN_SYSTEM else feed.drugs.get(code) or feed.drugs.get(label)
    if drug == "ignore":
        raise InvalidInput("not-used", "the site file ignores this drug")
    if drug and drug.startswith("fluid:"):
        kind = his.FluidKind[meaning_of(drug).name.upper()]
        return his.Fluid(kind, converted("volume_ml", amount, unit))
    if not drug:
        # Opioids are summed by name, so `fentaNYL citrate 50 mcg/mL` has to be fentanyl.
        first_word = plain_name(label or code).partition("_")[0]
        drug = first_word if first_word in MORPHINE_EQUIVALENTS else label or code
    if not plain_name(drug):
        raise InvalidInput("bad-value", "RXA-5 names no drug")
    return his.DrugDose(drug, amount, unit, _route_name(route))


def _route_name(route: Segment) -> str | None:
    """The route in an RXR segment: `iv` if its code or its label says so, or else the first that it has."""
    by_code = standard_route(route.text(1))
    by_label = standard_route(route.text(1, 2))
    if by_code in _INTRAVENOUS or by_label in _INTRAVENOUS:
        return "iv"
    return by_code or by_label
