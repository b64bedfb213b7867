"""RAS: doses that were given. An order is never a dose."""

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


def read_doses(conversion: Conversion) -> None:
    patient = order = ABSENT
    given: list[tuple[Segment, Segment, Segment]] = []
    routes: list[Segment] = []
    routable = 0
    for segment in conversion.message.segments:
        if segment.name in ("PID", "ORC"):
            patient, order = (segment, ABSENT) if segment.name == "PID" else (patient, segment)
            routable = len(given)
        elif segment.name == "RXA":
            given.append((patient, order, segment))
            routes.append(ABSENT)
        elif segment.name == "RXR":  # it follows the doses that it is for
            routes[routable:] = [segment] * (len(given) - routable)
            routable = len(given)
    for (patient, order, rxa), route in zip(given, routes, strict=True):
        try:
            _dose(conversion, conversion.patient(patient), order, rxa, route)
        except InvalidInput as why:
            conversion.skip(rxa.title(5), why)


def _dose(conversion: Conversion, patient: str | None, order: Segment, rxa: Segment, route: Segment) -> None:
    at = conversion.time(rxa.text(3))
    # Many senders number every dose of an order alike, so the time is part of a dose's identity.
    code = rxa.text(5) or rxa.text(5, 2)
    key = conversion.numbered("dose", order.text(2) or order.text(3), code, rxa.text(2), at)
    action, not_given = rxa.text(21).upper(), _NOT_GIVEN.get(rxa.text(20).upper())
    if action == "D" or (action == "U" and not_given):
        conversion.add(his.Withdrawal(), key, at, patient, status="D")
    elif not_given:
        raise InvalidInput("not-given", f"RXA-20 says that the dose was {not_given}")
    else:
        conversion.add(_body(conversion, rxa, route), key, at, patient, status="C" if action == "U" else "F")


def _body(conversion: Conversion, rxa: Segment, route: Segment) -> his.DrugDose | his.Fluid:
    feed, (amount, comparator), unit = conversion.feed, number(rxa.text(6)), unit_text(rxa, 7)
    unit = feed.units.get(unit, unit)
    if comparator or (amount == _UNKNOWN_AMOUNT and not unit):
        raise InvalidInput("bad-value", "the amount that was given is not known")
    if amount == 0:
        raise InvalidInput("not-given", "the amount is zero")
    code, label = rxa.text(5), rxa.text(5, 2)
    drug = code if rxa.text(5, 3) == OWN_SYSTEM else feed.drugs.get(code) or feed.drugs.get(label)
    if drug == "ignore":
        raise InvalidInput("not-used", "the site file ignores this drug")
    if drug and drug.startswith("fluid:"):
        return his.Fluid(his.FluidKind[meaning_of(drug).name.upper()], converted("volume_ml", amount, unit))
    if not drug:
        # Opioids are summed by name, so `fentaNYL citrate 50 mcg/mL` has to be fentanyl.
        first_word = plain_name(label or code).partition("_")[0]
        drug = first_word if first_word in MORPHINE_EQUIVALENTS else label or code
    if not plain_name(drug):
        raise InvalidInput("bad-value", "RXA-5 names no drug")
    ways = [standard_route(route.text(1, component)) for component in (1, 2)]
    way = "iv" if _INTRAVENOUS & set(ways) else ways[0] or ways[1]
    return his.DrugDose(drug, amount, unit, way)
