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
from .vitals import SampleBuilder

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
    """Read a message of results, such as an ORU, which may hold several patients."""
    for group in _groups(conversion.message.segments):
        try:
            subject = ObxSubject(conversion.patient(group.patient), None, group.order, group.specimen)
            read_rows(conversion, group.rows, subject, group.visit)
        except InvalidInput as why:
            conversion.skip("PID", why)


def _groups(segments: list[Segment]) -> Iterator[_OrderGroup]:
    """Group the rows by the patient, visit, order and specimen that they belong to.

    A specimen follows its rows in an ORU, but comes before its orders in most kinds of OUL.
    """
    group = _OrderGroup()
    specimen_first = False
    for segment in segments:
        name = segment.name
        if name == "SPM" and group.order is ABSENT:
            specimen_first = True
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
                specimen = group.specimen if specimen_first else ABSENT
                group = _OrderGroup(group.patient, group.visit, segment, specimen)
    if group.rows:
        yield group


def read_rows(conversion: Conversion, rows: list[Segment], subject: ObxSubject, visit: Segment) -> None:
    """Read one subject's OBX rows: vitals as samples, and all else as events.

    A row that cannot be used is noted, and the others are still read. This runs for every monitor message,
    so its three steps are written in line.
    """
    feed = conversion.feed
    header = conversion.message.header

    # Look up every code first, since a laboratory result in any row changes what a saturation means.
    sender = header.raw(3).lower()
    service = subject.order.raw(4).lower()
    mindray = "mindray" in sender + service or not (sender or service)
    meanings: list[Meaning | None] = []
    for obx in rows:
        try:
            meanings.append(feed.meaning(obx, mindray=mindray or obx.raw(4) in _MINDRAY_MODULES))
        except InvalidInput:
            meanings.append(None)
    from_specimen = any(meaning and meaning.kind == "lab" for meaning in meanings)

    # Read each row. One with a time but no value lends that time to the rows that it contains.
    samples = SampleBuilder(conversion)
    container_times: dict[str, str] = {}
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
            _check_usable(row)
            if meaning.kind in _VITAL:
                samples.add(row)
            else:
                read_fact(row)
        except InvalidInput as why:
            conversion.skip(obx.title(3), why)

    # Place the samples by their device, or else by their feed, or else by the bed in PV1-3.
    if samples:
        device = next((obx.repeats(18, 3)[0] for obx in rows if obx.raw(18)), [])
        names = [*filter(None, device), header.text(3, 2), header.text(3)]
        location = next((feed.devices[name] for name in names if name in feed.devices), None)
        location = location or feed.location or feed.place(visit, 3)
        samples.finish(subject.patient_id, location, next(filter(None, device), None))


def _why_unused(conversion: Conversion, obx: Segment, value: str, meaning: Meaning | None) -> InvalidInput:
    """The reason to skip a row whose code is ignored or unknown. One worth mapping is noted as unmapped."""
    code = obx.text(3)
    label = obx.text(3, 2)
    value_type = obx.raw(2)
    if meaning:
        return InvalidInput("not-used", "the site file ignores this code")
    if not value:
        return InvalidInput("not-used", "it has no value: a heading, or a part of a device")
    if value_type in _NOT_MEASUREMENTS:
        return InvalidInput("not-used", f"a row of type {value_type} is a waveform, a time or an attachment")
    if code:
        conversion.unmapped.append(Unmapped("codes", code, label))
    if code in CUFF_OR_LINE:
        return InvalidInput("cuff-or-line", f"{code} does not say cuff or line: map it in the site file")
    return InvalidInput("unmapped", "the code is not built in or in the site file")


def _check_usable(row: ObxRow) -> None:
    """Raise `InvalidInput` if the row's flags (OBX-8) or status (OBX-11) say not to use it.

    A withdrawn fact passes, so that it can take the earlier one back. A sample cannot be taken back.
    """
    if row.obx.raw(8):
        for flag, *_ in row.obx.repeats(8, 1):
            objection = _FLAGS.get(flag.upper())
            if objection:
                raise InvalidInput("flagged", f"OBX-8 is {flag}: {objection}")
    status = row.status
    if status in _USABLE or (status == "X" and row.conversion.feed.accept_status_x):
        return
    if status not in WITHDRAWN or row.meaning.kind in _VITAL:
        raise InvalidInput("status", f"OBX-11 is {status[:8]}: {_STATUSES.get(status, 'not a known status')}")


def _path(obx: Segment) -> str:
    """The row's place in its device (OBX-4), without trailing zeros.

    1.2.0.0 holds 1.2.1.0, which holds 1.2.1.5.
    """
    path = obx.raw(4)[:64]
    while path.endswith(".0"):
        path = path[:-2]
    return path


def _container_time(obx: Segment, times: dict[str, str]) -> str:
    """The time of the nearest row that contains this one. It is empty if none has a time."""
    path = _path(obx) if times else ""
    while path := path.rpartition(".")[0]:
        if path in times:
            return times[path]
    return ""
