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

_STATUS_RANKS = {"": 1, "C": 2, "A": 2, "D": 3, "W": 3}
_PRELIMINARY = ("P", "S")


class Remark(NamedTuple):
    """Why a part of a message was left out, or what is in doubt about a part that was used."""

    where: str
    reason: str
    message: str
    """It may quote the message, so it is not for logs."""


class Unmapped(NamedTuple):
    """A code that periop does not know, and the table of the site file in which to map it."""

    table: str
    code: str
    label: str


class Conversion:
    """What one message has given so far. The reader for its type fills it in.

    It also reads times and patient ids for the readers, since those depend on the header and the feed.
    """

    def __init__(self, message: Hl7Message, feed: Feed, received_at: int) -> None:
        self.message = message
        self.feed = feed
        self.received_at = received_at
        self.samples: list[VitalsSample] = []
        self.events: dict[str, his.HisEvent] = {}
        self.skipped: list[Remark] = []
        self.cautions: list[Remark] = []
        """Doubts about what was used."""
        self.unmapped: list[Unmapped] = []
        self.timed_by_receipt = False
        self.sent_at: int | None = None
        self._zone: tzinfo | None = feed.zone
        self._occurrences: Counter[tuple[object, ...]] = Counter()
        self._patients: dict[tuple[Segment, int], str | None] = {}
        self._send_time_error: InvalidInput | None = None
        text = message.header.text(7).lstrip("0")
        if text:
            try:
                stamp = read_time(text, feed.zone)
                self._zone = stamp.offset or feed.zone
                self.sent_at = stamp.nearest(received_at) if stamp.to_the_minute else None
            except InvalidInput as error:
                self._send_time_error = error

    @property
    def records(self) -> list[VitalsSample | his.HisEvent]:
        """All that is to be published: the events, and then the samples."""
        return [*self.events.values(), *self.samples]

    @property
    def faults(self) -> list[Remark]:
        """What was skipped for a reason that a healthy feed does not give."""
        return [remark for remark in self.skipped if remark.reason not in ROUTINE]

    @property
    def is_test(self) -> bool:
        """Whether MSH-11 marks the message as for training or debugging."""
        return self.message.header.text(11).upper() in ("T", "D")

    def skip(self, where: str, why: InvalidInput) -> None:
        """Note that a part of the message was left out."""
        self.skipped.append(Remark(where, why.reason, why.message))

    def caution(self, where: str, reason: str, message: str) -> None:
        """Note a doubt about something that was used, unless it is among the last few noted."""
        remark = Remark(where, reason, message)
        if remark not in self.cautions[-8:]:
            self.cautions.append(remark)

    def time(self, text: str, *, date_will_do: bool = False) -> int:
        """The instant that a time in this message stands for.

        A time with no offset takes MSH-7's, or else the feed's zone. One with no time of day is refused,
        unless `date_will_do`.
        """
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
        """The time for what has none of its own: MSH-7, or else the time of receipt."""
        if self.sent_at is not None:
            return self.sent_at
        if self._send_time_error and self._send_time_error.reason == "naive-time":
            raise self._send_time_error
        self.timed_by_receipt = True
        self.caution("MSH-7", "no-time", "there is no observation time or send time: stamped on receipt")
        return self.received_at

    def check_clock(self, at: int) -> None:
        """Add a caution if `at` is well after the message was sent."""
        if self.sent_at is not None and at > self.sent_at + MAX_CLOCK_LEAD:
            ahead = f"a time is {(at - self.sent_at) // MINUTE} minutes after the message was sent"
            self.caution("MSH-7", "clock", f"{ahead}: is a clock or time zone wrong?")

    def patient(self, segment: Segment, field: int = 3) -> str | None:
        """The patient's id in this field, or None if there is none.

        It is the site's own number for the patient; failing that a record number, or the first id.
        """
        if (segment, field) not in self._patients:
            self._patients[segment, field] = self._choose_patient_id(segment, field)
        return self._patients[segment, field]

    def _choose_patient_id(self, segment: Segment, field: int) -> str | None:
        ids = [
            (number, authority.split("&"), id_type)
            for number, _, _, authority, id_type in segment.repeats(field, 5)
            if number
        ]
        if not ids:
            return self.patient(segment, 2) if field == 3 and segment.name == "PID" else None
        wanted = self.feed.patient_authority
        if wanted:
            # Another authority's number could be one of this site's other patients.
            ours = [
                (number, authority, id_type)
                for number, authority, id_type in ids
                if wanted in authority or wanted == id_type
            ]
            _, first_authority, _ = ids[0]
            if ours:
                ids = ours
            elif len(ids) > 1 or any(first_authority):  # a lone id with no authority is taken as the site's
                raise InvalidInput("other-authority", f"{segment.name}-{field} has no id from {wanted}")
        # A medical record number comes first, and a social security number last.
        number, _, _ = min(ids, key=lambda each: (each[2] != "MR", each[2] == "SS"))
        return check_id("a patient id", number)

    def numbered(self, *key: object) -> tuple[object, ...]:
        """The key with a count added, which tells it apart from the same one earlier in this message."""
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
        """Add the event that says `body`, or raise `InvalidInput` if the workers would refuse it.

        `key` names the fact among those of its operation or patient, however often it is sent.
        """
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
        """The revision of an event from this message. Of two for one fact, the higher holds.

        What was sent later holds, except that a preliminary result never replaces a settled one. Between
        messages sent at one time, a correction holds, and then the higher control id.
        """
        digits = "".join(char for char in self.message.header.text(10)[-5:] if char in "0123456789")
        settled = 0 if status in _PRELIMINARY else 1
        sent_at = self.sent_at or 0
        return settled << 61 | sent_at << 19 | _STATUS_RANKS.get(status, 0) << 17 | int(digits or 0)
