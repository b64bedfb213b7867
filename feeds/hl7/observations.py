"""OBX rows: whose they are, when they were made, and whether they can be believed."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ...schemas.record import InvalidInput
from .codes import CUFF_OR_LINE, Meaning
from .conversion import Conversion, Unmapped
from .facts import read_fact
from .message import ABSENT, Segment
from .rows import WITHDRAWN, ObxRow, ObxSubject
from .values import value_text
from .vitals import Readings

_USABLE = frozenset({"", "R", "F", "P", "C", "S", "A", "B", "V", "U"})
_STATUSES = {
    "X": "invalid; if this sender marks good readings so, set accept_status_x in the site file",
    "I": "pending", "O": "only ordered", "N": "not asked for", "D": "deleted", "W": "sent in error",
}  # fmt: skip
_FLAGS = {
    **dict.fromkeys(("INV", "NAV", "BUSY", "NI", "OFF"), "not valid"),
    **dict.fromkeys(("DEMO", "TEST"), "not a patient's data"),
    **dict.fromkeys(("QUES", "CAL", "EARLY"), "doubtful"),
}
_NOT_MEASUREMENTS = frozenset({"NA", "MA", "CD", "ED", "RP", "DTM", "TS", "DR"})
_MINDRAY_MODULES = frozenset(map(str, range(2101, 2130)))  # OBX-4
_VITAL = ("channel", "nibp", "art")


@dataclass
class _OrderGroup:
    """One OBR and its rows."""

    patient: Segment = ABSENT
    visit: Segment = ABSENT
    order: Segment = ABSENT
    specimen: Segment = ABSENT
    rows: list[Segment] = field(default_factory=list)


def read_observations(conversion: Conversion) -> None:
    """An ORU, which may hold several patients."""
    for group in _groups(conversion.message.segments):
        try:
            subject = ObxSubject(conversion.patient(group.patient), None, group.order, group.specimen)
        except InvalidInput as why:
            conversion.skip("PID", why)
        else:
            read_rows(conversion, group.rows, subject, group.visit)


def _groups(segments: list[Segment]) -> Iterator[_OrderGroup]:
    """A specimen follows its rows in an ORU, but comes before its orders in most kinds of OUL."""
    group, specimen_first = _OrderGroup(), False
    for segment in segments:
        name = segment.name
        specimen_first |= name == "SPM" and group.order is ABSENT
        if name == "OBX":
            group.rows.append(segment)
        elif name == "SPM" and not specimen_first:
            group.specimen = segment
        elif name in ("PID", "PV1", "OBR", "SPM"):
            if group.rows:
                yield group
            if name == "PID":
                group = _OrderGroup(segment)
            elif name == "PV1":
                group = _OrderGroup(group.patient, segment)
            elif name == "SPM":
                group = _OrderGroup(group.patient, group.visit, specimen=segment)
            else:
                group = _OrderGroup(
                    group.patient, group.visit, segment, group.specimen if specimen_first else ABSENT
                )
    if group.rows:
        yield group


def read_rows(conversion: Conversion, rows: list[Segment], subject: ObxSubject, visit: Segment) -> None:
    feed, header = conversion.feed, conversion.message.header
    sender = header.raw(3).lower()
    mindray = "mindray" in sender + subject.order.raw(4).lower() or not (sender or subject.order.raw(4))
    readings = Readings(conversion)
    container_times: dict[str, str] = {}
    meanings: list[Meaning | None] = []
    for obx in rows:
        try:
            meanings.append(feed.meaning(obx, mindray=mindray or obx.raw(4) in _MINDRAY_MODULES))
        except InvalidInput:
            meanings.append(None)
    from_specimen = any(meaning and meaning.kind == "lab" for meaning in meanings)
    for obx, meaning in zip(rows, meanings, strict=True):
        value = value_text(obx)
        if not value and obx.raw(14):
            container_times[_path(obx)] = obx.text(14)
        try:
            if meaning is None or meaning.kind == "ignore":
                raise _why_unused(conversion, obx, value, meaning)
            if from_specimen and meaning.name == "spo2" and obx.text(3) == "2708-6":
                meaning = Meaning("lab", "sao2")  # the same code, but from a blood gas
            time = obx.text(14) or _container_time(obx, container_times) or subject.time
            row = ObxRow(conversion, subject, obx, meaning, value, time)
            _check_standing(row)
            if meaning.kind in _VITAL:
                readings.take(row)
            else:
                read_fact(row)
        except InvalidInput as why:
            conversion.skip(obx.title(3), why)
    if readings:
        device = next((obx.repeats(18, 3)[0] for obx in rows if obx.raw(18)), [])
        names = [*filter(None, device), header.text(3, 2), header.text(3)]
        location = next((feed.devices[name] for name in names if name in feed.devices), None)
        location = location or feed.location or feed.place(visit, 3)
        readings.finish(subject.patient_id, location, next(filter(None, device), None))


def _why_unused(conversion: Conversion, obx: Segment, value: str, meaning: Meaning | None) -> InvalidInput:
    code, label, kind = obx.text(3), obx.text(3, 2), obx.raw(2)
    if meaning:
        return InvalidInput("not-used", "the site file ignores this code")
    if not value:
        return InvalidInput("not-used", "it has no value: a heading, or a part of a device")
    if kind in _NOT_MEASUREMENTS:
        return InvalidInput("not-used", f"a row of type {kind} is a waveform, a time or an attachment")
    if code:
        conversion.unmapped.append(Unmapped("codes", code, label))
    if code in CUFF_OR_LINE:
        return InvalidInput("cuff-or-line", f"{code} does not say cuff or line: map it in the site file")
    return InvalidInput("unmapped", "the code is not built in or in the site file")


def _check_standing(row: ObxRow) -> None:
    if row.obx.raw(8):
        for flag, *_ in row.obx.repeats(8, 1):
            if verdict := _FLAGS.get(flag.upper()):
                raise InvalidInput("flagged", f"OBX-8 is {flag}: {verdict}")
    status = row.status
    if status in _USABLE or (status == "X" and row.conversion.feed.accept_status_x):
        return
    if status not in WITHDRAWN or row.meaning.kind in _VITAL:
        raise InvalidInput("status", f"OBX-11 is {status[:8]}: {_STATUSES.get(status, 'not a known status')}")


def _path(obx: Segment) -> str:
    """OBX-4 places a row in its device: 1.2.0.0 holds 1.2.1.0, which holds 1.2.1.5."""
    path = obx.raw(4)[:64]
    while path.endswith(".0"):
        path = path[:-2]
    return path


def _container_time(obx: Segment, times: dict[str, str]) -> str:
    path = _path(obx) if times else ""
    while path := path.rpartition(".")[0]:
        if path in times:
            return times[path]
    return ""
