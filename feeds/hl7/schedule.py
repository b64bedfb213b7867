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
_NOT_YET = ("X", "I", "O", "N")  # OBX-11
_TIME_TYPES = ("DTM", "TS")
_BOOKING = ("booking",)


def read_schedule(conversion: Conversion) -> None:
    """Read an SIU message: either a cancellation, or an operation's milestones, booking and other facts."""
    message = conversion.message
    trigger = message.header.text(9, 2)
    schedule = message.first("SCH")
    if trigger in _BLOCKS_A_SLOT:
        raise InvalidInput("not-used", "it blocks or opens a slot, and names no operation")
    subject = _subject(conversion, schedule)
    if trigger in _CANCELS or trigger == _ABANDONS or plain_name(schedule.text(25)) in _CANCELLED:
        # A cancellation takes the booking's place, so that booking the case again undoes it.
        key = ("abandoned",) if trigger == _ABANDONS else _BOOKING
        at = conversion.send_time()
        conversion.add(his.Cancellation(), key, at, subject.patient_id, subject.operation_id, status="D")
        return

    theatre, bay = _places(conversion)
    other_rows = []
    for obx in message.every("OBX"):
        if not _read_milestone(conversion, obx, subject, theatre, bay):
            other_rows.append(obx)
    scheduled_at = _scheduled_at(conversion)
    at = _booked_at(conversion, scheduled_at)
    service = message.first("AIS")
    if service is not ABSENT or trigger in _BOOKS:
        booking = _booking(conversion, service, theatre, scheduled_at)
        conversion.add(booking, _BOOKING, at, subject.patient_id, subject.operation_id)
    read_demographics(conversion, message.first("PID"), subject, at)
    read_rows(conversion, other_rows, subject._replace(default_at=at), ABSENT)


def _subject(conversion: Conversion, schedule: Segment) -> ObxSubject:
    """The operation that the SCH segment names, and its patient if the message has one."""
    fields = [conversion.feed.case_id] if conversion.feed.case_id else ["SCH-2", "SCH-1"]
    case_ids = (schedule.text(int(field.removeprefix("SCH-"))) for field in fields)
    operation_id = next(filter(None, case_ids), None)
    if operation_id is None:
        raise InvalidInput("no-operation", f"there is no case id in {' or '.join(fields)}")
    patients = {conversion.patient(segment) for segment in conversion.message.every("PID")}
    if len(patients) > 1:
        raise InvalidInput("several-patients", "one case names several patients")
    return ObxSubject(next(iter(patients), None), check_id("the case id", operation_id))


def _booked_at(conversion: Conversion, scheduled_at: int | None) -> int:
    """The time to give the booking: the earliest of the send time, the start and the milestones just read.

    Each update repeats the whole booking. It must stay dated before the operation, or it would leave the
    score as something learnt too late.
    """
    times = [conversion.sent_at, scheduled_at]
    times += [event.occurred_at for event in conversion.events.values()]
    return min(filter(None, times), default=None) or conversion.send_time()


def _booking(
    conversion: Conversion, service: Segment, theatre: str | None, scheduled_at: int | None
) -> his.Booking:
    """The booking for the procedure in an AIS segment, with what the site file knows of it."""
    code = service.text(3) or service.text(3, 2)
    traits = conversion.feed.procedures.get(code, ProcedureTraits())
    return his.Booking(code or None, location=theatre, scheduled_at=scheduled_at, **asdict(traits))


def _places(conversion: Conversion) -> tuple[str | None, str | None]:
    """The theatre and the recovery bay. PV1-3 is often a ward or a pool, so it counts only if asked for."""
    feed = conversion.feed
    theatre = None
    bay = None
    for resource in conversion.message.every("AIL"):
        if resource.text(2) == "D":  # it has been deleted from the booking
            continue
        place = feed.place(resource, 3)
        if _RECOVERY.search(resource.raw(4)):
            bay = bay or place
        else:
            theatre = theatre or place
    if theatre is None and feed.theatre_from_pv1:
        theatre = feed.place(conversion.message.first("PV1"), 3)
    return theatre, bay


def _scheduled_at(conversion: Conversion) -> int | None:
    """The planned start, from the first field that has one. One that cannot be read is skipped."""
    first = conversion.message.first
    time = first("AIS").text(4) or first("TQ1").text(7) or first("AIL").text(6) or first("SCH").text(11, 4)
    if time:
        try:
            return conversion.time(time, date_will_do=True)
        except InvalidInput as why:
            conversion.skip("the scheduled start", why)
    return None


def _read_milestone(
    conversion: Conversion, obx: Segment, subject: ObxSubject, theatre: str | None, bay: str | None
) -> bool:
    """Read the row if it is a tracking event, and say whether it was one, even if it had to be skipped."""
    code = obx.text(3)
    label = obx.text(3, 2)
    steps = conversion.feed.steps
    name = next((name for name in map(plain_name, (code, label)) if name in steps), None)
    if name is None and obx.raw(2) not in _TIME_TYPES:
        return False
    try:
        if name is None:
            conversion.unmapped.append(Unmapped("milestones", code or label, label))
            raise InvalidInput("unmapped", "the event's name is not built in or in the site file")
        step = steps[name]
        status = obx.text(11).upper()
        if step is None:
            raise InvalidInput("not-used", "the site file ignores this event")
        # Two events that mean the same step are two facts, of which the earlier counts.
        key = step.lower(), name
        if status in WITHDRAWN or obx.raw(5) == NULL:
            at = conversion.send_time()
            conversion.add(his.Withdrawal(), key, at, subject.patient_id, subject.operation_id, status="D")
        elif status in _NOT_YET or not obx.text(5):
            raise InvalidInput("no-value", "it has not happened yet")
        else:
            place = {his.Step.IN_ROOM: theatre, his.Step.IN_RECOVERY: bay}.get(step)
            at = conversion.time(obx.text(5))
            conversion.add(his.Milestone(step, place), key, at, subject.patient_id, subject.operation_id)
            if step is his.Step.IN_ROOM and place is None:
                conversion.caution("AIL-3", "no-location", "no theatre is named, so samples match by patient")
    except InvalidInput as why:
        conversion.skip(obx.title(3), why)
    return True
