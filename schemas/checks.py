"""What an input must satisfy before it is journalled. Each failure is an `InvalidInput` naming the cause."""

import re
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from . import his
from .kinds import KINDS
from .patients import pseudonym
from .record import DAY, MINUTE, InvalidInput, as_datetime
from .units import plain_name

MAX_ID_LENGTH = 128
MAX_TEXT_LENGTH = 512
MAX_ITEMS = 256
MAX_EXTRA_CHANNELS = 55
EARLIEST = 0
MAX_CLOCK_LEAD = 5 * MINUTE
"""Below the allowed lateness, so that a fast clock cannot make an operation's other samples late."""

MAX_BOOKING_LEAD = 3_653 * DAY
MAX_REVISION = 2**62
PRIVATE_ID = "private:"
"""An event id that starts so was derived from a patient's id, and is hashed as that is."""

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def check_time(field: str, at: int, now: int) -> None:
    """Refuse a time that is before 1970, or more than `MAX_CLOCK_LEAD` after `now`."""
    if at > now + MAX_CLOCK_LEAD:
        raise InvalidInput(
            "future-time",
            f"{field} is {(at - now) // MINUTE} minutes after {as_datetime(now):%Y-%m-%d %H:%M} UTC: "
            "is the sender's clock or time zone wrong, or is the time not in milliseconds?",
        )
    if at < EARLIEST:
        raise InvalidInput("past-time", f"{field} is before 1970")


def check_id(field: str, text: str) -> str:
    """Return the id, or refuse one that is blank, too long or holds a control character."""
    if not text.strip() or len(text) > MAX_ID_LENGTH:
        raise InvalidInput("bad-text", f"{field} must have 1 to {MAX_ID_LENGTH} characters, not only spaces")
    control = _CONTROL.search(text)
    if control:
        raise InvalidInput("bad-text", f"{field} holds the control character U+{ord(control[0]):04X}")
    return text


@lru_cache(maxsize=1024)
def channel_name(text: str) -> str:
    """The plain form of an extra channel's name. Both forms must pass `check_id`."""
    check_id("a channel's name", text)
    return check_id("a channel's name", plain_name(text))


def checked(event: his.HisEvent, now: int, key: bytes) -> his.HisEvent:
    """The event as the journal holds it: standard names and units, and patient ids hashed with `key`.

    Raises `InvalidInput` for the first fault that it finds.
    """
    bodies = event.bodies
    if len(bodies) != 1:
        raise InvalidInput(
            "bad-event", f"a HIS event needs exactly one known kind of fact, not {len(bodies)}"
        )
    names_nobody = event.operation_id is None and event.patient_id is None
    if names_nobody and not event.revision:
        raise InvalidInput("no-operation", "the event names neither an operation nor a patient")
    if not 0 <= event.revision <= MAX_REVISION:
        raise InvalidInput("bad-event", f"revision is {event.revision}, outside 0 to 2^62")
    for field in ("event_id", "operation_id", "patient_id"):
        text = getattr(event, field)
        if text is not None:
            check_id(field, text)
    check_time("occurred_at", event.occurred_at, now)
    check_time("recorded_at", event.known_at, now)
    if event.booking and not EARLIEST <= (event.booking.scheduled_at or 0) <= now + MAX_BOOKING_LEAD:
        raise InvalidInput("bad-event", "scheduled_at is not between 1970 and ten years from now")
    (body,) = bodies
    field = his.BODY_FIELDS[type(body)]
    _check_sizes(field, msgspec.to_builtins(body))
    standard = replace(event, **{field: KINDS[type(body)].check(body)})
    return _pseudonymised(standard, key)


def _pseudonymised(event: his.HisEvent, key: bytes) -> his.HisEvent:
    """The event with each patient id hashed, and its own id too if that was derived from one."""
    merge = event.merge
    if merge:
        former = check_id("former_patient_id", merge.former_patient_id)
        merge = his.PatientMerge(pseudonym(former, key))
    private = event.event_id.startswith(PRIVATE_ID)
    return replace(
        event,
        event_id=pseudonym(event.event_id, key) if private else event.event_id,
        patient_id=event.patient_id and pseudonym(event.patient_id, key),
        merge=merge,
    )


def _check_sizes(field: str, value: Any) -> None:
    """Refuse long text, a NUL or too many items, at any depth of a body given as plain values."""
    if isinstance(value, str):
        if len(value) > MAX_TEXT_LENGTH:
            raise InvalidInput("bad-text", f"{field} is longer than {MAX_TEXT_LENGTH} characters")
        if "\0" in value:
            raise InvalidInput("bad-text", f"{field} holds a NUL character")
    elif isinstance(value, (dict, list, tuple)):
        if len(value) > MAX_ITEMS:
            raise InvalidInput("too-large", f"{field} has more than {MAX_ITEMS} items")
        for item in value:
            _check_sizes(field, item)
            if isinstance(value, dict):
                _check_sizes(f"{field}.{item}", value[item])
