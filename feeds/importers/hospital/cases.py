"""The case table, which says what operations there are, and the table of their outcomes."""

from dataclasses import dataclass, field
from math import isnan
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....schemas import his
from ....schemas.checks import check_id
from ....schemas.record import DAY, HOUR, MINUTE, SECOND, InvalidInput
from ....schemas.timeline import Timeline, standing
from ....schemas.units import plain_name
from ...clinical_spellings import ASA_CLASSES, GRADES
from ...recording import Recording
from ..intake import Draft, FileRow
from .mapping import BOOKING_FIELDS, MEASURES, STEPS
from .sheet import Sheet

LONGEST = 3 * DAY

_SEXES = {
    **dict.fromkeys(("f", "female", "woman"), his.Sex.FEMALE),
    **dict.fromkeys(("m", "male", "man"), his.Sex.MALE),
    **dict.fromkeys(("o", "other"), his.Sex.OTHER),
    **dict.fromkeys(("u", "unknown"), his.Sex.UNKNOWN),
}
_URGENCIES = {urgency.lower(): urgency for urgency in his.Urgency} | {"emergency": his.Urgency.URGENT}


class ChannelReadings(NamedTuple):
    """One channel's, in 8 bytes each: they are all held until the last file has been read."""

    channel: str
    after_ms: NDArray[np.int32]
    """Since the operation began."""
    values: NDArray[np.float32]


@dataclass
class ImportedOperation:
    draft: Draft
    place: FileRow
    began_at: int
    ended_at: int
    timeline: Timeline = field(default_factory=Timeline)
    """From the case table alone."""
    readings: list[ChannelReadings] = field(default_factory=list)
    charted: set[tuple[float, his.Body]] = field(default_factory=set)

    def recording(self) -> Recording:
        began_at = np.int64(self.began_at)
        return self.draft.recording((name, began_at + after, values) for name, after, values in self.readings)


def read_cases(sheet: Sheet, operations: dict[str, ImportedOperation]) -> None:
    sheet.require("operation_id")
    sheet.require(*STEPS)
    ids, id_codes = sheet.ids("operation_id")
    patients, patient_codes = sheet.ids("patient_id")
    steps = {step: sheet.times(name).tolist() for name, step in STEPS.items()}
    places = {his.Step.IN_ROOM: sheet.texts("location"), his.Step.IN_RECOVERY: sheet.texts("bay")}
    found: dict[int, ImportedOperation] = {}
    for index in range(len(sheet)):
        operation_id, place = ids[id_codes[index]], sheet.place(index)
        times = {step: int(column[index]) for step, column in steps.items() if not isnan(column[index])}
        if not operation_id or not times:
            sheet.reject([index], "the case is left out: it has no id, or no time in theatre")
            continue
        draft = Draft(sheet.intake, operation_id, patients[patient_codes[index]] or None)
        try:
            check_id("operation_id", operation_id)
            check_id("patient_id", draft.patient_id or operation_id)
        except InvalidInput as error:
            sheet.reject([index], error.message)
            continue
        if other := operations.get(operation_id):
            sheet.reject([index], f"the case is already in {other.place[0]}, row {other.place[1]}")
            continue
        began = ended = next(iter(times.values()))
        for step, at in times.items():
            # Neighbouring steps are often charted a little out of order. Hours mean a wrong date.
            if ended - HOUR <= at <= began + LONGEST:
                draft.add(his.Milestone(step, places[step][index] if step in places else None), at, place)
                ended = max(at, ended)
            else:
                sheet.reject([index], f"{step.lower()} is out of order: is its date right?")
        found[index] = operations[operation_id] = ImportedOperation(draft, place, began, ended)
    _patients_and_bookings(sheet, found)
    _assessments(sheet, found)
    for operation in found.values():
        operation.timeline = Timeline.of(standing(operation.draft.events))


def _known_at(operation: ImportedOperation) -> int:
    """The table does not say when its facts were learnt. They count from an hour before the operation."""
    return operation.began_at - HOUR


def _patients_and_bookings(sheet: Sheet, operations: dict[int, ImportedOperation]) -> None:
    measures = {name: sheet.measures(name).tolist() for name in MEASURES}
    texts = {name: sheet.texts(name) for name in BOOKING_FIELDS}
    sexes, grades = sheet.choices("sex", _SEXES), sheet.choices("incision_grade", GRADES)
    classes, scheduled = sheet.texts("class"), sheet.times("scheduled_at").tolist()
    for index, operation in operations.items():
        at, draft = _known_at(operation), operation.draft
        measured = {name: values[index] for name, values in measures.items()}
        draft.add_patient(measured, sexes[index] or his.Sex.UNKNOWN, at, operation.place)
        booking = his.Booking(
            classes=(kind,) if (kind := classes[index]) else (),
            scheduled_at=None if isnan(scheduled[index]) else int(scheduled[index]),
            incision_grade=grades[index],
            **{name: values[index] or None for name, values in texts.items()},
        )
        if booking != his.Booking():
            draft.add(booking, at, operation.place)


def _assessments(sheet: Sheet, operations: dict[int, ImportedOperation]) -> None:
    def named(prefix: str) -> list[tuple[str, str]]:
        return sorted((plain_name(f.removeprefix(prefix)), f) for f in sheet.columns if f.startswith(prefix))

    asa, urgency = sheet.choices("asa", ASA_CLASSES), sheet.choices("urgency", _URGENCIES)
    flags = {name: sheet.flags(field) for name, field in named("has:")}
    measures = {name: sheet.numbers(field).tolist() for name, field in named("measure:")}
    grades = {name: sheet.texts(field) for name, field in named("grade:")}
    labs = {name: (sheet.numbers(f).tolist(), _lab_unit(sheet, f)) for name, f in named("lab:")}
    for index, operation in operations.items():
        graded = asa[index] or his.Assessment()
        assessment = his.Assessment(
            graded.asa,
            urgency[index] or graded.urgency,
            {name: flag for name, column in flags.items() if (flag := column[index]) is not None},
            {name: column[index] for name, column in measures.items() if not isnan(column[index])},
            {name: text for name, column in grades.items() if (text := column[index])},
        )
        if assessment != his.Assessment():
            operation.draft.add(assessment, _known_at(operation), operation.place)
        for name, (values, unit) in labs.items():
            if not isnan(values[index]):
                operation.draft.add(
                    his.LabResult(name, values[index], unit), _known_at(operation), operation.place
                )


def _lab_unit(sheet: Sheet, field: str) -> str:
    if (unit := sheet.unit_of(field)) is None:
        raise InvalidInput("unknown-unit", f"give the unit of {field} under [cases.units] in the mapping")
    return unit


def read_outcomes(sheet: Sheet, owners: list[ImportedOperation | None]) -> None:
    sheet.require("icu_hours", "discharged", "died_in_hospital", "died", "last_seen_alive")
    icu_hours, in_hospital = sheet.numbers("icu_hours").tolist(), sheet.flags("died_in_hospital")
    times = {name: sheet.times(name, end_of_day=True) for name in ("discharged", "died", "last_seen_alive")}
    no_death = sheet.blank("died")
    done = set()
    for index, operation in enumerate(owners):
        if operation is None:
            continue
        draft, place, after = operation.draft, sheet.place(index), operation.ended_at + MINUTE
        if draft.operation_id in done:
            sheet.reject([index], "the case's outcomes are already in an earlier row")
            continue
        done.add(draft.operation_id)
        known = {}
        for name, column in times.items():
            if column[index] < operation.began_at:
                sheet.reject([index], f"{name} is before the operation")
            elif not isnan(column[index]):
                known[name] = max(int(column[index]), after)  # a label, so never among a score's inputs
        left, died, died_here = known.get("discharged"), known.get("died"), in_hospital[index]
        if died_here is None and left and died:
            date_only = died % SECOND == SECOND - 1  # so it reads as the last moment of its day
            died_here = died - left < DAY if date_only else died <= left
        if died_here:
            if at := min(filter(None, (died, left)), default=None):
                draft.add_discharge(at, place, died=True)
            else:
                sheet.reject([index], "died_in_hospital needs the date in died or discharged")
        else:
            # Without the flag or a column of deaths, a discharge may just as well be a death.
            alive = died_here is False or died or (no_death[index] and "died_in_hospital" not in sheet)
            if left and not alive:
                sheet.reject([index], "the discharge is left out: nothing says that the patient was alive")
            elif left or died_here is False:
                draft.add_discharge(left or after, place, died=False)
            if died:
                draft.add(his.Death(died_here), died, place)
        if seen := known.get("last_seen_alive"):
            draft.add(his.FollowUp(), seen, place)
        if not isnan(hours := icu_hours[index]):
            ended = min(after + round(min(max(hours, 0), 1e6) * HOUR), died or left or sheet.intake.now)
            draft.add(his.IcuStay(hours), ended, place)
