"""Tables with many rows for each operation: vitals, labs, doses, fluids and pain scores."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from math import isnan
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....models.cohort import Indices
from ....models.inputs import Floats
from ....schemas import his
from ....schemas.checks import MAX_EXTRA_CHANNELS
from ....schemas.event_routing import LOOK_BACK, reached_at
from ....schemas.kinds import KINDS
from ....schemas.record import DAY, InvalidInput
from ....schemas.units import (
    ANALYTES,
    CHANNEL_LIMITS,
    MORPHINE_EQUIVALENTS,
    plain_name,
    standard_drug,
    standard_route,
)
from ...measures import as_float32, in_standard_unit
from ...tabular.cells import name_key
from .cases import LONGEST, ChannelReadings, ImportedOperation
from .sheet import Sheet

_FLUIDS = {name_key(kind): kind for kind in his.FluidKind if kind is not his.FluidKind.UNKNOWN}
_CHANNELS = {name_key(name): name for name in CHANNEL_LIMITS}

OperationsById = dict[str, ImportedOperation]


def rows_by_operation(
    sheet: Sheet, operations: OperationsById
) -> Iterator[tuple[ImportedOperation, Indices]]:
    sheet.require("operation_id")
    ids, codes = sheet.ids("operation_id")
    for code, rows in _groups(codes):
        if operation := operations.get(ids[code] or ""):
            yield operation, rows
        elif missing := ids[code]:
            sheet.reject(rows, f"operation {missing[:40]!r} is not among the cases")
        else:
            sheet.reject_gaps(rows, "operation_id")


def read_vitals(sheet: Sheet, operations: OperationsById) -> None:
    sheet.require("time")
    times = sheet.times("time")
    sheet.reject_gaps(np.flatnonzero(np.isnan(times)), "time")
    owned, usable = [], np.zeros(len(sheet), bool)
    for operation, rows in rows_by_operation(sheet, operations):
        rows = rows[~np.isnan(times[rows])]
        near = (times[rows] >= operation.began_at - DAY) & (times[rows] <= operation.began_at + LONGEST)
        sheet.reject(rows[~near], "time is days away from the operation: is its date right?")
        rows = rows[near].astype(np.int32)
        owned.append((operation, rows, (times[rows] - operation.began_at).astype(np.int32)))
        usable[rows] = True
    del times
    for channel, values in _long(sheet) if "channel" in sheet else _wide(sheet):
        values = np.where(usable, values, np.nan)
        sheet.intake.note_artefacts(channel, values, sheet.table.file, sheet.table.rows)
        for operation, rows, after_ms in owned:
            if (read := ~np.isnan(values[rows])).any():
                operation.readings.append(
                    ChannelReadings(channel, after_ms[read], as_float32(values[rows[read]]))
                )


def _wide(sheet: Sheet) -> Iterator[tuple[str, Floats]]:
    channels = {field: name for field in sheet.columns if (name := _channel(field))}
    if not channels:
        sheet.require("channel", "heart_rate", "another channel")
    _check_count(sheet, len(channels))
    return ((name, sheet.measures(field)) for field, name in channels.items())


def _long(sheet: Sheet) -> Iterator[tuple[str, Floats]]:
    sheet.require("value")
    (names, name_codes), (units, unit_codes) = sheet.coded("channel"), sheet.coded("unit")
    wanted = np.array([name != "" for name in names], bool)[name_codes]
    values = sheet.numbers("value", wanted)
    _check_count(sheet, len({_channel(name) for name in names if name} - {None}))
    for code, rows in _groups(name_codes):
        if (name := names[code]) is None:
            sheet.reject_gaps(rows, "channel")
        elif channel := _channel(name):
            column = np.full(len(sheet), np.nan)
            for unit_code, among in _groups(unit_codes[rows]):
                unit = units[unit_code] or sheet.unit_of(channel)
                try:
                    column[rows[among]] = in_standard_unit(channel, values[rows[among]], unit)
                except InvalidInput as error:
                    sheet.reject(rows[among], error.message)
            yield channel, column
        elif name:
            sheet.reject(
                rows, f"channel {name[:40]!r} is not known: translate it under [vitals.values.channel]"
            )


def _channel(name: str) -> str | None:
    own = name.lower().startswith("other:")
    return plain_name(name.partition(":")[2])[:100] or None if own else _CHANNELS.get(name_key(name))


def _check_count(sheet: Sheet, channels: int) -> None:
    if channels > MAX_EXTRA_CHANNELS:
        raise InvalidInput("too-large", f"{sheet.table.file} has more than {MAX_EXTRA_CHANNELS} channels")


def read_labs(sheet: Sheet, operations: OperationsById) -> None:
    for fields in (("operation_id", "patient_id"), ("time",), ("analyte",), ("value",)):
        sheet.require(*fields)
    analytes, units = sheet.texts("analyte"), sheet.texts("unit")
    values = sheet.numbers("value", np.array([name != "" for name in analytes], bool)).tolist()
    taken, reported = (sheet.times(field, end_of_day=True).tolist() for field in ("time", "reported"))

    def result(index: int, analyte: str, value: float) -> his.LabResult:
        return his.LabResult(analyte, value, units[index] or sheet.unit_of(analyte) or "")

    owners = owners_of(sheet, operations) if "operation_id" in sheet else None
    found = [[o] if o else [] for o in owners] if owners else _by_patient(sheet, operations, taken)
    _add(sheet, found, taken, {"analyte": analytes, "value": values}, result, reported)
    _note(sheet, "analytes that periop does not list, so units were not converted", analytes, ANALYTES)


def read_doses(sheet: Sheet, operations: OperationsById) -> None:
    drugs, units = sheet.texts("drug"), sheet.texts("unit")
    routes = [route and route.replace(".", "") for route in sheet.texts("route")]  # i.v.
    amounts = sheet.numbers("amount", np.array([name != "" for name in drugs], bool)).tolist()

    def dose(index: int, drug: str, amount: float) -> his.DrugDose:
        return his.DrugDose(drug, amount, units[index] or sheet.unit_of(drug) or "", routes[index] or None)

    _add_timed(sheet, operations, {"drug": drugs, "amount": amounts}, dose)
    _note(
        sheet,
        "drugs that do not count as opioids",
        [standard_drug(drug) for drug in drugs if drug],
        MORPHINE_EQUIVALENTS,
    )
    _note(sheet, "routes other than iv", [standard_route(route) or "" for route in routes], {"iv"})


def read_fluids(sheet: Sheet, operations: OperationsById) -> None:
    fields = {"kind": sheet.choices("kind", _FLUIDS), "volume_ml": sheet.measures("volume_ml").tolist()}
    _add_timed(sheet, operations, fields, lambda _, kind, volume: his.Fluid(kind, volume))


def read_pain(sheet: Sheet, operations: OperationsById) -> None:
    _add_timed(sheet, operations, {"score": sheet.numbers("score").tolist()}, lambda _, n: his.PainScore(n))


def owners_of(sheet: Sheet, operations: OperationsById) -> list[ImportedOperation | None]:
    owners: list[ImportedOperation | None] = [None] * len(sheet)
    for operation, rows in rows_by_operation(sheet, operations):
        for index in rows.tolist():
            owners[index] = operation
    return owners


def _by_patient(
    sheet: Sheet, operations: OperationsById, times: list[float]
) -> list[list[ImportedOperation]]:
    of_patient = defaultdict(list)
    for operation in operations.values():
        if operation.draft.patient_id:
            of_patient[operation.draft.patient_id].append(operation)
    patients, codes = sheet.ids("patient_id")
    found = []
    for index, (code, at) in enumerate(zip(codes.tolist(), times, strict=True)):
        theirs = of_patient.get(patient := patients[code] or "", [])
        found.append([] if isnan(at) else _taking_result(theirs, int(at)))
        if not patient or isnan(at):
            sheet.reject_gaps([index], "time" if patient else "patient_id")
        elif not theirs:
            sheet.reject([index], f"patient {patient[:40]!r} is not among the cases")
        elif not found[-1]:
            sheet.reject_gaps([index], f"operation within {LOOK_BACK // DAY} days after it")
    return found


def _taking_result(theirs: list[ImportedOperation], at: int) -> list[ImportedOperation]:
    """Which of a patient's operations take a result, by the rule of live matching.

    Live, one that follows the last step is taken in case more steps come. A table has them all, so such a
    result is from after the operation, and could give its outcome away.
    """
    by_id = {operation.draft.operation_id: operation for operation in theirs}
    timelines = {name: operation.timeline for name, operation in by_id.items()}
    reached = reached_at(KINDS[his.LabResult].reach, at, timelines)
    return [by_id[name] for name in reached if at <= by_id[name].ended_at]


def _add_timed(
    sheet: Sheet, operations: OperationsById, fields: dict[str, list[Any]], make: Callable[..., his.Body]
) -> None:
    for field in ("time", *fields):
        sheet.require(field)
    owners = [[operation] if operation else [] for operation in owners_of(sheet, operations)]
    _add(sheet, owners, sheet.times("time").tolist(), fields, make)


def _add(
    sheet: Sheet,
    owners: list[list[ImportedOperation]],
    times: list[float],
    fields: dict[str, list[Any]],
    make: Callable[..., his.Body],
    reported: Sequence[float] = (),
) -> None:
    """`make` is given the row's index and its `fields`, all of which it needs."""
    for index, (at, *cells) in enumerate(zip(times, *fields.values(), strict=True)):
        if "" in cells or not owners[index]:
            continue
        gaps = [
            name
            for name, cell in zip(("time", *fields), (at, *cells), strict=True)
            if cell is None or cell != cell
        ]
        if gaps:
            sheet.reject_gaps([index], gaps[0])
            continue
        body = make(index, *cells)
        known = int(max(reported[index], at)) if reported and not isnan(reported[index]) else None
        for operation in owners[index]:
            # Overlapping exports repeat rows, and a dose must not count twice.
            if (at, body) in operation.charted:
                sheet.reject([index], "the row repeats an earlier one")
            else:
                operation.charted.add((at, body))
                operation.draft.add(body, int(at), sheet.place(index), known)


def _note(sheet: Sheet, what: str, names: list[str | None], listed: Iterable[str]) -> None:
    if others := sorted({plain_name(name) for name in set(names) if name} - set(listed)):
        sheet.intake.notes.append(f"{sheet.table.file} has {what}: {', '.join(others[:40])}")


def _groups(codes: NDArray[np.int32]) -> Iterator[tuple[int, Indices]]:
    order = codes.argsort(kind="stable")
    edges = np.flatnonzero(np.diff(codes[order], prepend=-1, append=-1)).tolist()
    return ((int(codes[order[first]]), order[first:last]) for first, last in pairwise(edges))
