"""The case table, which says what operations there are, and the table of their outcomes."""

from dataclasses import dataclass, field
from math import isnan
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....models.inputs import Floats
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
"""A step or a reading that is longer than this after an operation began is taken to have a wrong date."""

_SEXES = {
    **dict.fromkeys(("f", "female", "woman"), his.Sex.FEMALE),
    **dict.fromkeys(("m", "male", "man"), his.Sex.MALE),
    **dict.fromkeys(("o", "other"), his.Sex.OTHER),
    **dict.fromkeys(("u", "unknown"), his.Sex.UNKNOWN),
}
_URGENCIES = {urgency.lower(): urgency for urgency in his.Urgency} | {"emergency": his.Urgency.URGENT}


class ChannelReadings(NamedTuple):
    """One channel's readings in one operation.

    Each takes only 8 bytes, because all are held until the last file has been read.
    """

    channel: str
    after_ms: NDArray[np.int32]
    """Since the operation began."""
    values: NDArray[np.float32]


@dataclass
class ImportedOperation:
    """An operation from the case table, which gathers its rows from the other tables as they are read."""

    draft: Draft
    place: FileRow
    began_at: int
    ended_at: int
    timeline: Timeline = field(default_factory=Timeline)
    """From the case table alone."""
    readings: list[ChannelReadings] = field(default_factory=list)
    charted: set[tuple[float, his.Body]] = field(default_factory=set)
    """The facts taken from the other tables, each with its time, so that a repeated row is noticed."""

    def recording(self) -> Recording:
        """The finished operation, once every table has been read."""
        began_at = np.int64(self.began_at)
        return self.draft.recording((name, began_at + after, values) for name, after, values in self.readings)


def read_cases(sheet: Sheet, operations: dict[str, ImportedOperation]) -> None:
    """Add an operation to `operations` for each usable row, with its milestones and pre-operative facts."""
    sheet.require("operation_id")
    sheet.require(*STEPS)
    by_index = _add_operations(sheet, operations)
    _add_patients_and_bookings(sheet, by_index)
    _add_assessments_and_labs(sheet, by_index)
    for operation in by_index.values():
        operation.timeline = Timeline.of(standing(operation.draft.events))


def _add_operations(sheet: Sheet, operations: dict[str, ImportedOperation]) -> dict[int, ImportedOperation]:
    """Add each row's operation with only its milestones, and return the new ones by their row's index."""
    ids, id_codes = sheet.ids("operation_id")
    patients, patient_codes = sheet.ids("patient_id")
    steps = {step: sheet.times(name).tolist() for name, step in STEPS.items()}
    locations = {his.Step.IN_ROOM: sheet.texts("location"), his.Step.IN_RECOVERY: sheet.texts("bay")}
    by_index: dict[int, ImportedOperation] = {}
    for index in range(len(sheet)):
        operation_id = ids[id_codes[index]]
        place = sheet.place(index)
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
        if operation_id in operations:
            file, row = operations[operation_id].place
            sheet.reject([index], f"the case is already in {file}, row {row}")
            continue
        began_at = next(iter(times.values()))
        ended_at = began_at
        for step, at in times.items():
            # Neighbouring steps are often charted a little out of order. Hours mean a wrong date.
            if ended_at - HOUR <= at <= began_at + LONGEST:
                location = locations[step][index] if step in locations else None
                draft.add(his.Milestone(step, location), at, place)
                ended_at = max(at, ended_at)
            else:
                sheet.reject([index], f"{step.lower()} is out of order: is its date right?")
        operation = ImportedOperation(draft, place, began_at, ended_at)
        operations[operation_id] = operation
        by_index[index] = operation
    return by_index


def _known_at(operation: ImportedOperation) -> int:
    """When the case table's facts count as known: an hour before the operation, as the table does not say."""
    return operation.began_at - HOUR


def _add_patients_and_bookings(sheet: Sheet, operations: dict[int, ImportedOperation]) -> None:
    measures = {name: sheet.measures(name).tolist() for name in MEASURES}
    texts = {name: sheet.texts(name) for name in BOOKING_FIELDS}
    sexes = sheet.choices("sex", _SEXES)
    grades = sheet.choices("incision_grade", GRADES)
    classes = sheet.texts("class")
    booked = sheet.times("booked_at", end_of_day=True).tolist()
    scheduled = sheet.times("scheduled_at").tolist()
    for index, operation in operations.items():
        at = _known_at(operation)
        measured = {name: values[index] for name, values in measures.items()}
        operation.draft.add_patient(measured, sexes[index] or his.Sex.UNKNOWN, at, operation.place)
        procedure_class = classes[index]
        booking = his.Booking(
            classes=(procedure_class,) if procedure_class else (),
            scheduled_at=None if isnan(scheduled[index]) else int(scheduled[index]),
            incision_grade=grades[index],
            **{name: values[index] or None for name, values in texts.items()},
        )
        if not isnan(booked[index]):
            operation.draft.add(booking, min(int(booked[index]), at), operation.place)
        elif booking != his.Booking():
            operation.draft.add(booking, at, operation.place)


def _add_assessments_and_labs(sheet: Sheet, operations: dict[int, ImportedOperation]) -> None:
    asa_classes = sheet.choices("asa", ASA_CLASSES)
    urgencies = sheet.choices("urgency", _URGENCIES)
    flags = {name: sheet.flags(field) for name, field in _open_fields(sheet, "has:")}
    measures = {name: sheet.numbers(field).tolist() for name, field in _open_fields(sheet, "measure:")}
    grades = {name: sheet.texts(field) for name, field in _open_fields(sheet, "grade:")}
    labs = {
        name: (sheet.numbers(field).tolist(), _lab_unit(sheet, field))
        for name, field in _open_fields(sheet, "lab:")
    }
    for index, operation in operations.items():
        at = _known_at(operation)
        asa_class = asa_classes[index] or his.Assessment()
        row_flags = {name: column[index] for name, column in flags.items()}
        row_grades = {name: column[index] for name, column in grades.items()}
        assessment = his.Assessment(
            asa=asa_class.asa,
            urgency=urgencies[index] or asa_class.urgency,
            comorbidities={name: flag for name, flag in row_flags.items() if flag is not None},
            measures={name: column[index] for name, column in measures.items() if not isnan(column[index])},
            grades={name: text for name, text in row_grades.items() if text},
        )
        if assessment != his.Assessment():
            operation.draft.add(assessment, at, operation.place)
        for name, (values, unit) in labs.items():
            if not isnan(values[index]):
                operation.draft.add(his.LabResult(name, values[index], unit), at, operation.place)


def _open_fields(sheet: Sheet, prefix: str) -> list[tuple[str, str]]:
    """The name and field of each field with this prefix, such as `("diabetes", "has:diabetes")`, in order."""
    fields = [field for field in sheet.columns if field.startswith(prefix)]
    return sorted((plain_name(field.removeprefix(prefix)), field) for field in fields)


def _lab_unit(sheet: Sheet, field: str) -> str:
    """The unit of a `lab:` field, which the mapping must give."""
    unit = sheet.unit_of(field)
    if unit is None:
        raise InvalidInput("unknown-unit", f"give the unit of {field} under [cases.units] in the mapping")
    return unit


def read_outcomes(sheet: Sheet, owners: list[ImportedOperation | None]) -> None:
    """Add each row's discharge, death, follow-up and stay in intensive care to its operation in `owners`."""
    sheet.require("icu_hours", "discharged", "died_in_hospital", "died", "last_seen_alive")
    icu_hours = sheet.numbers("icu_hours").tolist()
    died_in_hospital = sheet.flags("died_in_hospital")
    times = {name: sheet.times(name, end_of_day=True) for name in ("discharged", "died", "last_seen_alive")}
    death_is_blank = sheet.blank("died")
    done = set()
    for index, operation in enumerate(owners):
        if operation is None:
            continue
        draft = operation.draft
        if draft.operation_id in done:
            sheet.reject([index], "the case's outcomes are already in an earlier row")
            continue
        done.add(draft.operation_id)
        known = _outcome_times(sheet, index, operation, times)
        outcome = _OutcomeRow(
            discharged_at=known.get("discharged"),
            died_at=known.get("died"),
            died_in_hospital=died_in_hospital[index],
            death_is_blank=death_is_blank[index],
        )
        _add_discharge_and_death(sheet, index, operation, outcome)
        place = sheet.place(index)
        last_seen_at = known.get("last_seen_alive")
        if last_seen_at:
            draft.add(his.FollowUp(), last_seen_at, place)
        hours = icu_hours[index]
        if not isnan(hours):
            stay_ms = round(min(max(hours, 0), 1e6) * HOUR)
            latest = outcome.died_at or outcome.discharged_at or sheet.intake.now
            draft.add(his.IcuStay(hours), min(_just_after(operation) + stay_ms, latest), place)


class _OutcomeRow(NamedTuple):
    """What one row says of how the hospital stay ended."""

    discharged_at: int | None
    died_at: int | None
    died_in_hospital: bool | None
    death_is_blank: bool
    """The table has a column for the date of death, and this row leaves it empty."""


def _just_after(operation: ImportedOperation) -> int:
    """The earliest time that an outcome is given. It is a label, so it is never among a score's inputs."""
    return operation.ended_at + MINUTE


def _outcome_times(
    sheet: Sheet, index: int, operation: ImportedOperation, times: dict[str, Floats]
) -> dict[str, int]:
    """The row's times, by field. One before the operation is rejected, and one during it is put after it."""
    known = {}
    for name, column in times.items():
        if column[index] < operation.began_at:
            sheet.reject([index], f"{name} is before the operation")
        elif not isnan(column[index]):
            known[name] = max(int(column[index]), _just_after(operation))
    return known


def _add_discharge_and_death(
    sheet: Sheet, index: int, operation: ImportedOperation, outcome: _OutcomeRow
) -> None:
    """Add how the stay ended. Where no flag says whether a death was in hospital, the two dates do."""
    discharged_at, died_at, died_in_hospital, death_is_blank = outcome
    draft = operation.draft
    place = sheet.place(index)
    if died_in_hospital is None and discharged_at and died_at:
        date_only = died_at % SECOND == SECOND - 1  # so it reads as the last moment of its day
        died_in_hospital = died_at - discharged_at < DAY if date_only else died_at <= discharged_at

    if died_in_hospital:
        at = min(filter(None, (died_at, discharged_at)), default=None)
        if at:
            draft.add_discharge(at, place, died=True)
        else:
            sheet.reject([index], "died_in_hospital needs the date in died or discharged")
        return

    # Without the flag or a column of deaths, a discharge may just as well be a death.
    no_death_listed = death_is_blank and "died_in_hospital" not in sheet
    left_alive = died_in_hospital is False or died_at or no_death_listed
    if discharged_at and not left_alive:
        sheet.reject([index], "the discharge is left out: nothing says that the patient was alive")
    elif discharged_at or died_in_hospital is False:
        draft.add_discharge(discharged_at or _just_after(operation), place, died=False)
    if died_at:
        draft.add(his.Death(died_in_hospital), died_at, place)
