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
from ..stream import Timed, merged
from .codes import LOINC, MDC, OWN_SYSTEM
from .message import escape, segment_text
from .times import time_text

_CODES = {
    (meaning.kind, meaning.name): f"{code}^{meaning.name or meaning.kind}^{system}"
    for system, table in (("LN", LOINC), ("MDC", MDC))
    for code, meaning in reversed(table.items())
}
_UNITS = dict.fromkeys(CHANNELS[:6], "mm[Hg]") | {"heart_rate": "/min", "pulse": "/min", "spo2": "%"}


class _Entry(NamedTuple):
    """An OBX row."""

    meaning: str
    value: object
    unit: str = ""


def hospital_stream(suite: Suite, now: int) -> Iterator[Timed]:
    """As `Suite.stream`, with samples by bed. Staff admit the patient on every other monitor."""
    stays: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)

    def recordings() -> Iterator[Recording]:
        for operation in suite:
            for event in standing(operation.recording.events):
                if event.milestone and (place := event.milestone.location) and place[-1] in "13579":
                    insort(stays[place], (event.occurred_at, operation.patient_id))
            yield operation.recording

    for at, record in merged(recordings(), until=max(now, suite.ends_at()), by_location=True):
        if isinstance(record, VitalsSample) and (stay := stays.get(record.location or "")):
            record = replace(record, patient_id=stay[bisect_right(stay, at, key=lambda each: each[0]) - 1][1])
        yield Timed(at, record)


class Speaker:
    """Writes records as messages, all marked as test data. Give them in the order that they became known."""

    def __init__(self) -> None:
        self._control_ids = count(1)
        self._said: dict[str, his.HisEvent] = {}
        self._last_cuffs: dict[str | None, tuple[str | None, list[str]]] = {}

    def message(self, record: VitalsSample | his.HisEvent) -> bytes:
        if isinstance(record, VitalsSample):
            sender, kind, body, sent_at = "MONITORS", "ORU^R01", self._monitor(record), record.observed_at
        else:
            (sender, kind, body), sent_at = _fact(record, self._said.get(record.event_id)), record.known_at
            if record.dose or record.fluid:
                self._said[record.event_id] = record
        header = {3: sender, 4: "SIMULATOR", 7: time_text(sent_at), 9: kind, 10: next(self._control_ids)}
        return "".join([segment_text("MSH", header | {11: "T", 12: "2.6"}), *body]).encode()

    def _monitor(self, sample: VitalsSample) -> list[str]:
        """As real monitors do, it repeats the last cuff reading under the time of its cycle."""
        time, device = time_text(sample.observed_at), escape(sample.device_id or "")
        rows = {
            name: f"OBX||NM|{_CODES['channel', name]}||{value:g}|{_UNITS[name]}|||||R|||{time}||||{device}\r"
            for name in CHANNELS
            if (value := getattr(sample, name)) is not None
        }
        if cuff := [rows.pop(name) for name in CHANNELS[:3] if name in rows]:
            self._last_cuffs[sample.location] = sample.patient_id, cuff
        patient_id, cuff = self._last_cuffs.get(sample.location, (None, []))
        return [
            _patient(sample.patient_id),
            f"PV1||I|{escape(sample.location or '')}\r",
            f"OBR|1|||182777000^monitoring of patient^SCT|||{time}\r",
            *rows.values(),
            *(cuff if patient_id == sample.patient_id else []),
        ]


def _fact(event: his.HisEvent, earlier: his.HisEvent | None) -> tuple[str, str, list[str]]:
    """The sender, the message type and the segments after MSH. `earlier` is the revision before this."""
    time, patient = time_text(event.occurred_at), _patient(event.patient_id)
    case = segment_text("SCH", {2: escape(event.operation_id or "")})
    occasion = segment_text("EVN", {2: time})
    match event.body:
        case his.Booking() as booking:
            details = asdict(booking)
            service = {3: escape(details.pop("procedure")), 4: time_text(details.pop("scheduled_at"))}
            theatre = segment_text("AIL", {3: escape(details.pop("location"))})
            rows = [_row(_Entry(f"booking:{name}", value)) for name, value in details.items() if value]
            return "THEATRES", "SIU^S12", [case, patient, *rows, segment_text("AIS", service), theatre]
        case his.Milestone(step=step, location=location):
            row = segment_text("OBX", {2: "DTM", 3: step, 5: time, 11: "C" if event.revision else "F"})
            place = {3: escape(location or ""), 4: "recovery" if step is his.Step.IN_RECOVERY else "theatre"}
            return "THEATRES", "SIU^S14", [case, patient, row, segment_text("AIL", place)]
        case his.PatientFacts(age_years=age, sex=sex, height_cm=height, weight_kg=weight):
            born = "" if age is None else f"{as_datetime(event.occurred_at).year - int(age)}0101"
            rows = [_row(_Entry("height", height, "cm")), _row(_Entry("weight", weight, "kg"))]
            return (
                "ADMISSIONS",
                "ADT^A01",
                [occasion, _patient(event.patient_id, {7: born, 8: sex[0]}), *rows],
            )
        case his.Discharge(alive=alive):
            visit = segment_text("PV1", {36: "01" if alive else "20", 45: time})
            return "ADMISSIONS", "ADT^A03", [occasion, patient, visit]
        case his.Death():
            return "ADMISSIONS", "ADT^A08", [occasion, _patient(event.patient_id, {29: time, 30: "Y"})]
    order = escape(event.event_id)
    if event.dose or (earlier and earlier.dose):
        # A dose's time is part of its identity, so a wrong time is put right by deleting the dose.
        moved = earlier is not None and (not event.dose or earlier.occurred_at != event.occurred_at)
        doses = [_dose(earlier, "D")] if earlier and moved else []
        doses += [_dose(event, "U" if earlier and not moved else "A")] if event.dose else []
        return "ANAESTHESIA", "RAS^O17", [patient, segment_text("ORC", {1: "RE", 2: order}), *doses]
    status, body = (
        ("D", earlier.body) if earlier and event.withdrawal else ("FC"[event.revision > 0], event.body)
    )
    rows = [_row(entry, {11: status, 21: order}) for entry in _entries(body)]
    return (
        "LAB" if event.lab else "CHART",
        "ORU^R01",
        [patient, segment_text("OBR", {3: order, 7: time}), *rows],
    )


def _entries(body: his.Body) -> list[_Entry]:
    match body:
        case his.LabResult():
            return [_Entry(f"lab:{body.analyte}", body.value, body.unit)]
        case his.Fluid():
            return [_Entry(f"fluid:{body.kind.lower()}", body.volume_ml, "mL")]
        case his.Assessment():
            found = (_Entry(f"has:{name}", "NY"[bool(has)]) for name, has in body.comorbidities.items())
            return [_Entry("asa", body.asa), _Entry("urgency", body.urgency), *found]
        case his.PainScore():
            return [_Entry("pain", body.score)]
        case his.IcuStay():
            return [_Entry("icu_hours", body.hours, "h")]
        case his.FollowUp():
            return [_Entry("follow_up", "Y")]
    raise NotImplementedError(f"the simulator has no message for a {type(body).__name__}")


def _patient(patient_id: str | None, more: dict[int, object] | None = None) -> str:
    return segment_text("PID", {3: f"{escape(patient_id)}^^^SIM^MR" if patient_id else "", **(more or {})})


def _row(entry: _Entry, more: dict[int, object] | None = None) -> str:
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


def _dose(event: his.HisEvent, action: str) -> str:
    assert event.dose
    drug, amount, unit = escape(event.dose.drug), event.dose.amount, escape(event.dose.unit)
    fields = {1: 0, 2: 1, 3: time_text(event.occurred_at), 5: f"{drug}^{drug}^L", 6: amount, 7: unit}
    route = segment_text("RXR", {1: escape(event.dose.route or "IV")})
    return segment_text("RXA", fields | {20: "CP", 21: action}) + route
