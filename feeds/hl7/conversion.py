"""One message on its way to events: who sent it and when, what it has given, and what was left out."""

from collections import Counter
from datetime import tzinfo
from typing import NamedTuple

from ...schemas import his
from ...schemas.checks import MAX_CLOCK_LEAD, PRIVATE_ID, check_id, checked
from ...schemas.outputs import event_id
from ...schemas.record import DAY, MINUTE, InvalidInput
from ...schemas.vitals import VitalsSample
from .message import Hl7Message, Segment
from .site import Feed
from .times import read_time

ROUTINE = frozenset({
    "not-used", "unmapped", "no-value", "not-a-number", "flagged", "status", "implausible", "second-source",
    "not-given", "no-patient", "venous", "test-data",
})  # fmt: skip
"""The reasons that a healthy feed gives all day. Any other is a fault, and the message is kept."""

_TIERS = {"": 1, "C": 2, "A": 2, "D": 3, "W": 3}
_PRELIMINARY = ("P", "S")


class Remark(NamedTuple):
    where: str
    reason: str
    message: str
    """It may quote the message, so it is not for logs."""


class Unmapped(NamedTuple):
    table: str
    code: str
    label: str


class Conversion:
    def __init__(self, message: Hl7Message, feed: Feed, received_at: int) -> None:
        self.message, self.feed, self.received_at = message, feed, received_at
        self.samples: list[VitalsSample] = []
        self.events: dict[str, his.HisEvent] = {}
        self.skipped: list[Remark] = []
        self.cautions: list[Remark] = []
        """About what was used."""
        self.unmapped: list[Unmapped] = []
        self.timed_by_receipt = False
        self.sent_at: int | None = None
        self._zone: tzinfo | None = feed.zone
        self._occurrences: Counter[tuple[object, ...]] = Counter()
        self._patients: dict[tuple[Segment, int], str | None] = {}
        self._no_send_time: InvalidInput | None = None
        if text := message.header.text(7).lstrip("0"):
            try:
                stamp = read_time(text, feed.zone)
                self._zone = stamp.offset or feed.zone
                self.sent_at = stamp.nearest(received_at) if stamp.to_the_minute else None
            except InvalidInput as error:
                self._no_send_time = error

    @property
    def records(self) -> list[VitalsSample | his.HisEvent]:
        return [*self.events.values(), *self.samples]

    @property
    def faults(self) -> list[Remark]:
        return [remark for remark in self.skipped if remark.reason not in ROUTINE]

    @property
    def is_test(self) -> bool:
        """MSH-11 says training or debugging."""
        return self.message.header.text(11).upper() in ("T", "D")

    def skip(self, where: str, why: InvalidInput) -> None:
        self.skipped.append(Remark(where, why.reason, why.message))

    def caution(self, where: str, reason: str, message: str) -> None:
        if (remark := Remark(where, reason, message)) not in self.cautions[-8:]:
            self.cautions.append(remark)

    def time(self, text: str, *, date_will_do: bool = False) -> int:
        """A time with no offset takes MSH-7's, or else the feed's zone."""
        stamp = read_time(text, self._zone)
        reference = self.sent_at or self.received_at
        if stamp.earliest != stamp.latest:
            self.caution(text, "repeated-hour", "it came twice that night: taken as the one nearer to now")
        if stamp.to_the_minute:
            return stamp.nearest(reference)
        if not date_will_do:
            raise InvalidInput("bad-time", f"{text} has no time of day")
        # The latest that it can have been, so that nothing seems to be known sooner than it was.
        self.caution(text, "date-only", "it has no time of day: taken as the end of that day, or as now")
        return max(stamp.earliest, min(stamp.earliest + DAY - MINUTE, reference))

    def send_time(self) -> int:
        """For what has no time of its own: MSH-7, or else the time of receipt."""
        if self.sent_at is not None:
            return self.sent_at
        if self._no_send_time and self._no_send_time.reason == "naive-time":
            raise self._no_send_time
        self.timed_by_receipt = True
        self.caution("MSH-7", "no-time", "there is no observation time or send time: stamped on receipt")
        return self.received_at

    def check_clock(self, at: int) -> None:
        if self.sent_at is not None and at > self.sent_at + MAX_CLOCK_LEAD:
            ahead = f"a time is {(at - self.sent_at) // MINUTE} minutes after the message was sent"
            self.caution("MSH-7", "clock", f"{ahead}: is a clock or time zone wrong?")

    def patient(self, segment: Segment, field: int = 3) -> str | None:
        """The site's own number for the patient; failing that a record number, or the first id."""
        if (segment, field) not in self._patients:
            self._patients[segment, field] = self._patient(segment, field)
        return self._patients[segment, field]

    def _patient(self, segment: Segment, field: int) -> str | None:
        ids = [(row[0], row[3].split("&"), row[4]) for row in segment.repeats(field, 5) if row[0]]
        if not ids:
            return self.patient(segment, 2) if field == 3 and segment.name == "PID" else None
        if wanted := self.feed.patient_authority:
            # Another authority's number could be one of this site's other patients.
            ours = [row for row in ids if wanted in row[1] or wanted == row[2]]
            ids = ours or [row for row in ids if len(ids) == 1 and not any(row[1])]
            if not ids:
                raise InvalidInput("other-authority", f"{segment.name}-{field} has no id from {wanted}")
        return check_id("a patient id", min(ids, key=lambda row: (row[2] != "MR", row[2] == "SS"))[0])

    def numbered(self, *key: object) -> tuple[object, ...]:
        """The key, told apart from the same one earlier in this message."""
        self._occurrences[key] += 1
        return *key, self._occurrences[key]

    def add(
        self,
        body: his.Body,
        key: tuple[object, ...],
        at: int,
        patient_id: str | None,
        operation_id: str | None = None,
        status: str = "F",
    ) -> None:
        """`key` names the fact among those of its operation or patient, however often it is sent."""
        if operation_id is None and patient_id is None:
            raise InvalidInput("no-patient", "the message names no patient (PID-3)")
        identity = f"{key[0]}:{event_id(operation_id or patient_id, *key)}"
        event = his.HisEvent.of(
            body,
            identity if operation_id else PRIVATE_ID + identity,
            at,
            operation_id=operation_id,
            patient_id=patient_id,
            recorded_at=self.sent_at if self.sent_at and self.sent_at > at else None,
            revision=self._revision(status),
        )
        checked(event, event.known_at, b"")  # the workers' verdict, while the sender can still be told
        self.check_clock(at)
        self.events[event.event_id] = event

    def _revision(self, status: str) -> int:
        """What was sent later holds, except that a preliminary result never replaces a settled one.

        Between messages sent at one time, a correction holds, and then the higher control id.
        """
        digits = "".join(char for char in self.message.header.text(10)[-5:] if char in "0123456789")
        settled, sent_at = status not in _PRELIMINARY, self.sent_at or 0
        return settled << 61 | sent_at << 19 | _TIERS.get(status, 0) << 17 | int(digits or 0)
