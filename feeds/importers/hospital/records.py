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
    """Each operation that the sheet names, with its rows' indices. Rows that name no case are rejected."""
    sheet.require("operation_id")
    ids, codes = sheet.ids("operation_id")
    for code, rows in _groups(codes):
        operation_id = ids[code]
        if not operation_id:
            sheet.reject_gaps(rows, "operation_id")
        elif operation_id in operations:
            yield operations[operation_id], rows
        else:
            sheet.reject(rows, f"operation {operation_id[:40]!r} is not among the cases")


def read_vitals(sheet: Sheet, operations: OperationsById) -> None:
    """Add monitor readings, from a table with either a row for each reading or a column for each channel."""
    sheet.require("time")
    times = sheet.times("time")
    sheet.reject_gaps(np.flatnonzero(np.isnan(times)), "time")
    owned = []
    usable = np.zeros(len(sheet), bool)
    for operation, rows in rows_by_operation(sheet, operations):
        rows = rows[~np.isnan(times[rows])]
        near = (times[rows] >= operation.began_at - DAY) & (times[rows] <= operation.began_at + LONGEST)
        sheet.reject(rows[~near], "time is days away from the operation: is its date right?")
        rows = rows[near].astype(np.int32)
        owned.append((operation, rows, (times[rows] - operation.began_at).astype(np.int32)))
        usable[rows] = True
    del times
    channels = _long_channels(sheet) if "channel" in sheet else _wide_channels(sheet)
    for channel, values in channels:
        values = np.where(usable, values, np.nan)
        sheet.intake.note_artefacts(channel, values, sheet.table.file, sheet.table.rows)
        for operation, rows, after_ms in owned:
            read = ~np.isnan(values[rows])
            if read.any():
                operation.readings.append(
                    ChannelReadings(channel, after_ms[read], as_float32(values[rows[read]]))
                )


def _wide_channels(sheet: Sheet) -> Iterator[tuple[str, Floats]]:
    """Each channel and its value in every row, from a table with a column for each channel."""
    named = {field: _channel(field) for field in sheet.columns}
    channels = {field: channel for field, channel in named.items() if channel}
    if not channels:
        sheet.require("channel", "heart_rate", "another channel")
    _check_channel_count(sheet, len(channels))
    return ((channel, sheet.measures(field)) for field, channel in channels.items())


def _long_channels(sheet: Sheet) -> Iterator[tuple[str, Floats]]:
    """Each channel and its value in every row, from a table with a row for each reading.

    A channel is NaN in the rows of the others.
    """
    sheet.require("value")
    names, name_codes = sheet.coded("channel")
    units, unit_codes = sheet.coded("unit")
    wanted = np.array([name != "" for name in names], bool)[name_codes]
    values = sheet.numbers("value", wanted)
    _check_channel_count(sheet, len({_channel(name) for name in names if name} - {None}))
    for code, rows in _groups(name_codes):
        name = names[code]
        if name is None:
            sheet.reject_gaps(rows, "channel")
            continue
        channel = _channel(name)
        if channel:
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
    """The channel that a name stands for, if any: one of periop's, or after `other:` the site's own."""
    if name.lower().startswith("other:"):
        return plain_name(name.partition(":")[2])[:100] or None
    return _CHANNELS.get(name_key(name))


def _check_channel_count(sheet: Sheet, channels: int) -> None:
    if channels > MAX_EXTRA_CHANNELS:
        raise InvalidInput("too-large", f"{sheet.table.file} has more than {MAX_EXTRA_CHANNELS} channels")


def read_labs(sheet: Sheet, operations: OperationsById) -> None:
    """Add lab results, by operation id or, if the table has none, by patient and time."""
    sheet.require("operation_id", "patient_id")
    for field in ("time", "analyte", "value"):
        sheet.require(field)
    analytes = sheet.texts("analyte")
    units = sheet.texts("unit")
    values = sheet.numbers("value", np.array([name != "" for name in analytes], bool)).tolist()
    taken = sheet.times("time", end_of_day=True).tolist()
    reported = sheet.times("reported", end_of_day=True).tolist()

    def result(index: int, analyte: str, value: float) -> his.LabResult:
        return his.LabResult(analyte, value, units[index] or sheet.unit_of(analyte) or "")

    owners = _owners_by_id(sheet, operations) if "operation_id" in sheet else []
    if not owners:
        owners = _owners_by_patient(sheet, operations, taken)
    _add_facts(sheet, owners, taken, {"analyte": analytes, "value": values}, result, reported)
    _note_unlisted(
        sheet, "analytes that periop does not list, so units were not converted", analytes, ANALYTES
    )


def read_doses(sheet: Sheet, operations: OperationsById) -> None:
    """Add drug doses, and note the drugs that do not count as opioids and the routes other than iv."""
    drugs = sheet.texts("drug")
    units = sheet.texts("unit")
    routes = [route and route.replace(".", "") for route in sheet.texts("route")]  # i.v.
    amounts = sheet.numbers("amount", np.array([name != "" for name in drugs], bool)).tolist()

    def dose(index: int, drug: str, amount: float) -> his.DrugDose:
        return his.DrugDose(drug, amount, units[index] or sheet.unit_of(drug) or "", routes[index] or None)

    _add_timed_facts(sheet, operations, {"drug": drugs, "amount": amounts}, dose)
    standard_drugs = [standard_drug(drug) for drug in drugs if drug]
    _note_unlisted(sheet, "drugs that do not count as opioids", standard_drugs, MORPHINE_EQUIVALENTS)
    standard_routes = [standard_route(route) or "" for route in routes]
    _note_unlisted(sheet, "routes other than iv", standard_routes, {"iv"})


def read_fluids(sheet: Sheet, operations: OperationsById) -> None:
    """Add the volumes that were given or lost, in mL."""
    fields = {"kind": sheet.choices("kind", _FLUIDS), "volume_ml": sheet.measures("volume_ml").tolist()}
    _add_timed_facts(sheet, operations, fields, lambda _, kind, volume: his.Fluid(kind, volume))


def read_pain(sheet: Sheet, operations: OperationsById) -> None:
    """Add each row's pain score to the operation that it names."""
    fields = {"score": sheet.numbers("score").tolist()}
    _add_timed_facts(sheet, operations, fields, lambda _, score: his.PainScore(score))


def owners_of(sheet: Sheet, operations: OperationsById) -> list[ImportedOperation | None]:
    """The operation that each row names. It is None for a row that names no case, which is rejected."""
    owners: list[ImportedOperation | None] = [None] * len(sheet)
    for operation, rows in rows_by_operation(sheet, operations):
        for index in rows.tolist():
            owners[index] = operation
    return owners


def _owners_by_id(sheet: Sheet, operations: OperationsById) -> list[list[ImportedOperation]]:
    """`owners_of` in the form that `_add_facts` takes: a list of one operation, or of none, for each row."""
    return [[operation] if operation else [] for operation in owners_of(sheet, operations)]


def _owners_by_patient(
    sheet: Sheet, operations: OperationsById, times: list[float]
) -> list[list[ImportedOperation]]:
    """For each row, those of its patient's operations that take its result. A row with none is rejected."""
    of_patient = defaultdict(list)
    for operation in operations.values():
        if operation.draft.patient_id:
            of_patient[operation.draft.patient_id].append(operation)
    patients, codes = sheet.ids("patient_id")
    owners = []
    for index, (code, at) in enumerate(zip(codes.tolist(), times, strict=True)):
        patient = patients[code] or ""
        theirs = of_patient.get(patient, [])
        taking = [] if isnan(at) else _taking_result(theirs, int(at))
        owners.append(taking)
        if not patient:
            sheet.reject_gaps([index], "patient_id")
        elif isnan(at):
            sheet.reject_gaps([index], "time")
        elif not theirs:
            sheet.reject([index], f"patient {patient[:40]!r} is not among the cases")
        elif not taking:
            sheet.reject_gaps([index], f"operation within {LOOK_BACK // DAY} days after it")
    return owners


def _taking_result(theirs: list[ImportedOperation], at: int) -> list[ImportedOperation]:
    """Which of a patient's operations take a result, by the rule of live matching.

    Live, one that follows the last step is taken in case more steps come. A table has them all, so such a
    result is from after the operation, and could give its outcome away.
    """
    by_id = {operation.draft.operation_id: operation for operation in theirs}
    timelines = {name: operation.timeline for name, operation in by_id.items()}
    reached = reached_at(KINDS[his.LabResult].reach, at, timelines)
    return [by_id[name] for name in reached if at <= by_id[name].ended_at]


def _add_timed_facts(
    sheet: Sheet, operations: OperationsById, fields: dict[str, list[Any]], make: Callable[..., his.Body]
) -> None:
    """`_add_facts` for a table whose rows each give an operation id and a time."""
    for field in ("time", *fields):
        sheet.require(field)
    owners = _owners_by_id(sheet, operations)
    _add_facts(sheet, owners, sheet.times("time").tolist(), fields, make)


def _add_facts(
    sheet: Sheet,
    owners: list[list[ImportedOperation]],
    times: list[float],
    fields: dict[str, list[Any]],
    make: Callable[..., his.Body],
    reported: Sequence[float] = (),
) -> None:
    """Make a fact of each row, and add it to each of the row's owners.

    `make` is given the row's index and its `fields`, all of which it needs: a row with a gap is rejected. One
    with a word that the mapping translates to `""` is passed over.
    """
    for index, (at, *cells) in enumerate(zip(times, *fields.values(), strict=True)):
        if "" in cells or not owners[index]:
            continue
        gaps = [
            name
            for name, cell in zip(("time", *fields), (at, *cells), strict=True)
            if cell is None or cell != cell  # NaN
        ]
        if gaps:
            sheet.reject_gaps([index], gaps[0])
            continue
        body = make(index, *cells)
        recorded_at = None
        if reported and not isnan(reported[index]):
            recorded_at = int(max(reported[index], at))
        for operation in owners[index]:
            # Overlapping exports repeat rows, and a dose must not count twice.
            if (at, body) in operation.charted:
                sheet.reject([index], "the row repeats an earlier one")
            else:
                operation.charted.add((at, body))
                operation.draft.add(body, int(at), sheet.place(index), recorded_at)


def _note_unlisted(sheet: Sheet, what: str, names: Iterable[str | None], listed: Iterable[str]) -> None:
    """Tell the user which of the names are not `listed`. `what` says what that makes them."""
    unlisted = sorted({plain_name(name) for name in set(names) if name} - set(listed))
    if unlisted:
        sheet.intake.notes.append(f"{sheet.table.file} has {what}: {', '.join(unlisted[:40])}")


def _groups(codes: NDArray[np.int32]) -> Iterator[tuple[int, Indices]]:
    """Each distinct code, with the indices at which it occurs."""
    order = codes.argsort(kind="stable")
    edges = np.flatnonzero(np.diff(codes[order], prepend=-1, append=-1)).tolist()
    return ((int(codes[order[first]]), order[first:last]) for first, last in pairwise(edges))
