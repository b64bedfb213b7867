"""SIU: an operation's id, its booking, and the milestones that theatre systems send with it."""

import re

from msgspec.structs import asdict

from ...schemas import his
from ...schemas.checks import check_id
from ...schemas.record import InvalidInput
from ...schemas.units import plain_name
from .admissions import read_demographics
from .conversion import Conversion, Unmapped
from .message import ABSENT, NULL, Segment
from .observations import read_rows
from .rows import WITHDRAWN, ObxSubject
from .site import ProcedureTraits

_BOOKS = ("S12", "S13")
_CANCELS = ("S15", "S17", "S26")
_ABANDONS = "S16"
_BLOCKS_A_SLOT = ("S23", "S24")
_CANCELLED = ("cancelled", "canceled", "deleted", "noshow", "no_show")  # SCH-25
_RECOVERY = re.compile("recovery|pacu", re.IGNORECASE)  # AIL-4
_TIME_TYPES = ("DTM", "TS")
_BOOKING = ("booking",)


def read_schedule(conversion: Conversion) -> None:
    message, feed = conversion.message, conversion.feed
    trigger, case = message.header.text(9, 2), message.first("SCH")
    if trigger in _BLOCKS_A_SLOT:
        raise InvalidInput("not-used", "it blocks or opens a slot, and names no operation")
    fields = [feed.case_id] if feed.case_id else ["SCH-2", "SCH-1"]
    operation_id = next(filter(None, (case.text(int(field[-1])) for field in fields)), None)
    if operation_id is None:
        raise InvalidInput("no-operation", f"there is no case id in {' or '.join(fields)}")
    patients = {conversion.patient(segment) for segment in message.every("PID")}
    if len(patients) > 1:
        raise InvalidInput("several-patients", "one case names several patients")
    subject = ObxSubject(next(iter(patients), None), check_id("the case id", operation_id))
    if trigger in (*_CANCELS, _ABANDONS) or plain_name(case.text(25)) in _CANCELLED:
        # A cancellation takes the booking's place, so that booking the case again undoes it.
        key = ("abandoned",) if trigger == _ABANDONS else _BOOKING
        conversion.add(his.Cancellation(), key, conversion.send_time(), *subject[:2], status="D")
        return

    theatre, bay = _places(conversion)
    rows = [obx for obx in message.every("OBX") if not _milestone(conversion, obx, subject, theatre, bay)]
    # Each update repeats the whole booking. It must stay dated before the operation, or it would leave
    # the score as something learnt too late.
    scheduled_at = _scheduled_at(conversion)
    reached = (event.occurred_at for event in conversion.events.values())
    at = min(filter(None, (conversion.sent_at, scheduled_at, *reached)), default=None)
    at = at or conversion.send_time()
    if (service := message.first("AIS")) is not ABSENT or trigger in _BOOKS:
        code = service.text(3) or service.text(3, 2)
        known = asdict(feed.procedures.get(code, ProcedureTraits()))
        booking = his.Booking(code or None, location=theatre, scheduled_at=scheduled_at, **known)
        conversion.add(booking, _BOOKING, at, *subject[:2])
    read_demographics(conversion, message.first("PID"), subject, at)
    read_rows(conversion, rows, subject._replace(default_at=at), ABSENT)


def _places(conversion: Conversion) -> tuple[str | None, str | None]:
    """The theatre and the recovery bay. PV1-3 is often a ward or a pool, so it counts only if asked for."""
    feed, message = conversion.feed, conversion.message
    places: dict[bool, str] = {}
    for resource in message.every("AIL"):
        if resource.text(2) != "D" and (place := feed.place(resource, 3)):
            places.setdefault(bool(_RECOVERY.search(resource.raw(4))), place)
    fallback = feed.place(message.first("PV1"), 3) if feed.theatre_from_pv1 else None
    return places.get(False, fallback), places.get(True)


def _scheduled_at(conversion: Conversion) -> int | None:
    first = conversion.message.first
    times = first("AIS").text(4), first("TQ1").text(7), first("AIL").text(6), first("SCH").text(11, 4)
    if time := next(filter(None, times), None):
        try:
            return conversion.time(time, date_will_do=True)
        except InvalidInput as why:
            conversion.skip("the scheduled start", why)
    return None


def _milestone(
    conversion: Conversion, obx: Segment, subject: ObxSubject, theatre: str | None, bay: str | None
) -> bool:
    """Takes the row if it is a tracking event, and says whether it was."""
    code, label, steps = obx.text(3), obx.text(3, 2), conversion.feed.steps
    name = next((name for name in map(plain_name, (code, label)) if name in steps), None)
    if name is None and obx.raw(2) not in _TIME_TYPES:
        return False
    try:
        if name is None:
            conversion.unmapped.append(Unmapped("milestones", code or label, label))
            raise InvalidInput("unmapped", "the event's name is not built in or in the site file")
        step, status = steps[name], obx.text(11).upper()
        if step is None:
            raise InvalidInput("not-used", "the site file ignores this event")
        # Two events that mean the same step are two facts, of which the earlier counts.
        key = step.lower(), name
        if status in WITHDRAWN or obx.raw(5) == NULL:
            conversion.add(his.Withdrawal(), key, conversion.send_time(), *subject[:2], status="D")
        elif status in ("X", "I", "O", "N") or not obx.text(5):
            raise InvalidInput("no-value", "it has not happened yet")
        else:
            place = {his.Step.IN_ROOM: theatre, his.Step.IN_RECOVERY: bay}.get(step)
            conversion.add(his.Milestone(step, place), key, conversion.time(obx.text(5)), *subject[:2])
            if step is his.Step.IN_ROOM and place is None:
                conversion.caution("AIL-3", "no-location", "no theatre is named, so samples match by patient")
    except InvalidInput as why:
        conversion.skip(obx.title(3), why)
    return True
