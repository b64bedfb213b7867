"""The simulated suite as a hospital's systems would tell it: only the theatre system knows an operation."""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from msgspec.structs import asdict, replace

from ...schemas import his
from ...schemas.record import as_datetime
from ...schemas.timeline import standing
from ...schemas.vitals import CHANNELS, VitalsSample
from ..recording import Recording
from ..simulator import Suite
from ..stream import TimedRecord, merged
from .codes import LOINC, MDC, OWN_SYSTEM
from .message import escape, segment_text
from .times import time_text

_CODES = {
    (meaning.kind, meaning.name): f"{code}^{meaning.name or meaning.kind}^{system}"
    for system, table in (("LN", LOINC), ("MDC", MDC))
    for code, meaning in reversed(table.items())
}
_UNITS = dict.fromkeys(CHANNELS[:6], "mm[Hg]") | {"heart_rate": "/min", "pulse": "/min", "spo2": "%"}


class _ObxEntry(NamedTuple):
    """What one OBX row is to say. `meaning` is as a site file writes it."""

    meaning: str
    value: object
    unit: str = ""


class _OutgoingMessage(NamedTuple):
    """A message that has yet to be given its header."""

    sender: str
    message_type: str
    segments: list[str]


def hospital_stream(suite: Suite, now: int) -> Iterator[TimedRecord]:
    """The suite's records as `Suite.stream` gives them, with samples by bed.

    Staff admit the patient on every other monitor, so samples from odd-numbered beds also name the patient.
    """
    arrivals_by_bed: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)

    def recordings() -> Iterator[Recording]:
        for operation in suite:
            for event in standing(operation.recording.events):
                place = event.milestone.location if event.milestone else None
                if place and place[-1] in "13579":
                    insort(arrivals_by_bed[place], (event.occurred_at, operation.patient_id))
            yield operation.recording

    for at, record in merged(recordings(), until=max(now, suite.ends_at()), by_location=True):
        if isinstance(record, VitalsSample):
            arrivals = arrivals_by_bed.get(record.location or "")
            if arrivals:
                latest = bisect_right(arrivals, at, key=lambda arrival: arrival[0]) - 1
                _, patient_id = arrivals[latest]
                record = replace(record, patient_id=patient_id)
        yield TimedRecord(at, record)


class MessageWriter:
    """Writes records as messages, all marked as test data. Give them in the order that they became known."""

    def __init__(self) -> None:
        self._control_ids = count(1)
        self._sent_treatments: dict[str, his.HisEvent] = {}
        self._last_cuffs: dict[str | None, tuple[str | None, list[str]]] = {}

    def message(self, record: VitalsSample | his.HisEvent) -> bytes:
        """The message that a hospital's system would send for this record, without MLLP framing."""
        if isinstance(record, VitalsSample):
            sender = "MONITORS"
            message_type = "ORU^R01"
            segments = self._monitor_segments(record)
            sent_at = record.observed_at
        else:
            earlier = self._sent_treatments.get(record.event_id)
            sender, message_type, segments = _event_message(record, earlier)
            sent_at = record.known_at
            if record.dose or record.fluid:
                self._sent_treatments[record.event_id] = record
        header = {
            3: sender, 4: "SIMULATOR", 7: time_text(sent_at), 9: message_type, 10: next(self._control_ids),
            11: "T", 12: "2.6",
        }  # fmt: skip
        return "".join([segment_text("MSH", header), *segments]).encode()

    def _monitor_segments(self, sample: VitalsSample) -> list[str]:
        """The segments after MSH for one sample.

        As real monitors do, it repeats the last cuff reading under the time of its cycle.
        """
        time = time_text(sample.observed_at)
        device = escape(sample.device_id or "")
        rows = {}
        for name in CHANNELS:
            value = getattr(sample, name)
            if value is not None:
                code = _CODES["channel", name]
                rows[name] = f"OBX||NM|{code}||{value:g}|{_UNITS[name]}|||||R|||{time}||||{device}\r"
        cuff = [rows.pop(name) for name in CHANNELS[:3] if name in rows]
        if cuff:
            self._last_cuffs[sample.location] = sample.patient_id, cuff
        patient_id, cuff = self._last_cuffs.get(sample.location, (None, []))
        return [
            _pid(sample.patient_id),
            f"PV1||I|{escape(sample.location or '')}\r",
            f"OBR|1|||182777000^monitoring of patient^SCT|||{time}\r",
            *rows.values(),
            *(cuff if patient_id == sample.patient_id else []),
        ]


def _event_message(event: his.HisEvent, earlier: his.HisEvent | None) -> _OutgoingMessage:
    """The message for a HIS event, from the system that would know it. `earlier` is the revision before."""
    match event.body:
        case his.Booking() as booking:
            return _booking_message(event, booking)
        case his.Milestone() as milestone:
            return _milestone_message(event, milestone)
        case his.PatientFacts() as facts:
            return _admission_message(event, facts)
        case his.Discharge(alive=alive):
            visit = segment_text("PV1", {36: "01" if alive else "20", 45: time_text(event.occurred_at)})
            return _OutgoingMessage("ADMISSIONS", "ADT^A03", [_evn(event), _pid(event.patient_id), visit])
        case his.Death():
            patient = _pid(event.patient_id, {29: time_text(event.occurred_at), 30: "Y"})
            return _OutgoingMessage("ADMISSIONS", "ADT^A08", [_evn(event), patient])
    if event.dose or (earlier and earlier.dose):
        return _dose_message(event, earlier)
    return _result_message(event, earlier)


def _booking_message(event: his.HisEvent, booking: his.Booking) -> _OutgoingMessage:
    """A new appointment. The details that an SIU has no field for go in OBX rows."""
    details = asdict(booking)
    procedure = escape(details.pop("procedure"))
    service = segment_text("AIS", {3: procedure, 4: time_text(details.pop("scheduled_at"))})
    theatre = segment_text("AIL", {3: escape(details.pop("location"))})
    rows = [_obx(_ObxEntry(f"booking:{name}", value)) for name, value in details.items() if value]
    segments = [_sch(event), _pid(event.patient_id), *rows, service, theatre]
    return _OutgoingMessage("THEATRES", "SIU^S12", segments)


def _milestone_message(event: his.HisEvent, milestone: his.Milestone) -> _OutgoingMessage:
    """An update to the appointment, with the milestone as a tracking event."""
    status = "C" if event.revision else "F"
    row = segment_text("OBX", {2: "DTM", 3: milestone.step, 5: time_text(event.occurred_at), 11: status})
    place_type = "recovery" if milestone.step is his.Step.IN_RECOVERY else "theatre"
    place = segment_text("AIL", {3: escape(milestone.location or ""), 4: place_type})
    return _OutgoingMessage("THEATRES", "SIU^S14", [_sch(event), _pid(event.patient_id), row, place])


def _admission_message(event: his.HisEvent, facts: his.PatientFacts) -> _OutgoingMessage:
    """An admission. The birth date is the 1 January that gives the patient's age."""
    born = ""
    if facts.age_years is not None:
        born = f"{as_datetime(event.occurred_at).year - int(facts.age_years)}0101"
    patient = _pid(event.patient_id, {7: born, 8: facts.sex[0]})
    height = _obx(_ObxEntry("height", facts.height_cm, "cm"))
    weight = _obx(_ObxEntry("weight", facts.weight_kg, "kg"))
    return _OutgoingMessage("ADMISSIONS", "ADT^A01", [_evn(event), patient, height, weight])


def _dose_message(event: his.HisEvent, earlier: his.HisEvent | None) -> _OutgoingMessage:
    """A dose that is added, updated or deleted.

    A dose's time is part of its identity, so a wrong time is put right by deleting the dose and adding it.
    """
    segments = [_pid(event.patient_id), segment_text("ORC", {1: "RE", 2: escape(event.event_id)})]
    if earlier is None:
        segments.append(_rxa_and_rxr(event, "A"))
    elif not event.dose:
        segments.append(_rxa_and_rxr(earlier, "D"))
    elif earlier.occurred_at != event.occurred_at:
        segments.append(_rxa_and_rxr(earlier, "D"))
        segments.append(_rxa_and_rxr(event, "A"))
    else:
        segments.append(_rxa_and_rxr(event, "U"))
    return _OutgoingMessage("ANAESTHESIA", "RAS^O17", segments)


def _result_message(event: his.HisEvent, earlier: his.HisEvent | None) -> _OutgoingMessage:
    """A laboratory result or a flowsheet entry. A withdrawal repeats the earlier rows as deleted."""
    if earlier and event.withdrawal:
        status = "D"
        body = earlier.body
    else:
        status = "C" if event.revision > 0 else "F"
        body = event.body
    order_id = escape(event.event_id)
    order = segment_text("OBR", {3: order_id, 7: time_text(event.occurred_at)})
    rows = [_obx(entry, {11: status, 21: order_id}) for entry in _entries(body)]
    return _OutgoingMessage(
        "LAB" if event.lab else "CHART", "ORU^R01", [_pid(event.patient_id), order, *rows]
    )


def _entries(body: his.Body) -> list[_ObxEntry]:
    """The rows that say what this body does."""
    match body:
        case his.LabResult():
            return [_ObxEntry(f"lab:{body.analyte}", body.value, body.unit)]
        case his.Fluid():
            return [_ObxEntry(f"fluid:{body.kind.lower()}", body.volume_ml, "mL")]
        case his.Assessment():
            entries = [_ObxEntry("asa", body.asa), _ObxEntry("urgency", body.urgency)]
            for name, has in body.comorbidities.items():
                entries.append(_ObxEntry(f"has:{name}", "Y" if has else "N"))
            return entries
        case his.PainScore():
            return [_ObxEntry("pain", body.score)]
        case his.IcuStay():
            return [_ObxEntry("icu_hours", body.hours, "h")]
        case his.FollowUp():
            return [_ObxEntry("follow_up", "Y")]
    raise NotImplementedError(f"the simulator has no message for a {type(body).__name__}")


def _sch(event: his.HisEvent) -> str:
    """The segment that names the event's operation."""
    return segment_text("SCH", {2: escape(event.operation_id or "")})


def _evn(event: his.HisEvent) -> str:
    """The segment that says when the event happened."""
    return segment_text("EVN", {2: time_text(event.occurred_at)})


def _pid(patient_id: str | None, more: dict[int, object] | None = None) -> str:
    """The segment that names the patient, with any `more` fields by number."""
    return segment_text("PID", {3: f"{escape(patient_id)}^^^SIM^MR" if patient_id else "", **(more or {})})


def _obx(entry: _ObxEntry, more: dict[int, object] | None = None) -> str:
    """One row, under a standard code or else periop's own. `more` adds or overrides fields by number."""
    kind, _, name = entry.meaning.partition(":")
    values = entry.value if isinstance(entry.value, tuple) else (entry.value,)
    fields: dict[int, object] = {
        2: "NM" if isinstance(entry.value, int | float) else "ST",
        3: _CODES.get((kind, name), f"{entry.meaning}^^{OWN_SYSTEM}"),
        5: "~".join(escape(str(value)) for value in values),
        6: escape(entry.unit),
        11: "F",
    }
    return segment_text("OBX", fields | (more or {}))


def _rxa_and_rxr(event: his.HisEvent, action: str) -> str:
    """The segments for a dose and its route. `action` is RXA-21: A to add, U to update or D to delete."""
    assert event.dose
    drug = escape(event.dose.drug)
    amount = event.dose.amount
    unit = escape(event.dose.unit)
    fields = {1: 0, 2: 1, 3: time_text(event.occurred_at), 5: f"{drug}^{drug}^L", 6: amount, 7: unit}
    route = segment_text("RXR", {1: escape(event.dose.route or "IV")})
    return segment_text("RXA", fields | {20: "CP", 21: action}) + route
