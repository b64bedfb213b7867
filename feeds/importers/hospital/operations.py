"""All the tables together, as operations."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ....schemas.record import InvalidInput
from ...recording import Recording
from ..intake import Intake
from . import records
from .cases import ImportedOperation, read_cases, read_outcomes
from .mapping import Mapping
from .sheet import Sheet, files_by_table

_READERS: dict[str, Callable[[Sheet, dict[str, ImportedOperation]], None]] = {
    "cases": read_cases,
    "vitals": records.read_vitals,
    "labs": records.read_labs,
    "doses": records.read_doses,
    "fluids": records.read_fluids,
    "pain": records.read_pain,
    "outcomes": lambda sheet, operations: read_outcomes(sheet, records.owners_of(sheet, operations)),
}


def read_hospital(paths: Iterable[Path], mapping: Mapping, intake: Intake) -> Iterator[Recording]:
    """The operations in a hospital's tables, in the order that they began.

    Every file is read before the first operation is given, so a refusal leaves nothing behind.
    """
    operations = _read_tables(paths, mapping, intake)
    for operation_id in sorted(operations, key=lambda key: (operations[key].began_at, key)):
        yield operations.pop(operation_id).recording()


def _read_tables(paths: Iterable[Path], mapping: Mapping, intake: Intake) -> dict[str, ImportedOperation]:
    """Read the case table and then the others into operations, and note the columns that no table read."""
    files = files_by_table(paths, mapping, intake)
    operations: dict[str, ImportedOperation] = {}
    unread: dict[str, set[str]] = {}
    for name, layout in mapping.layouts():
        for file in files[name]:
            sheet = Sheet(path=file, name=name, layout=layout, mapping=mapping, intake=intake)
            _READERS[name](sheet, operations)
            where = f"{file}, sheet {layout.sheet}" if layout.sheet else str(file)
            unread[where] = unread.get(where, sheet.unread()) & sheet.unread()
            del sheet  # or it is still held while the next is read
        if not operations:
            cause = f": {intake.first_rejections[0]}" if intake.first_rejections else ""
            raise InvalidInput("bad-table", f"{files[name][0]} has no case that can be read{cause}")
    for where, columns in unread.items():
        if columns:
            intake.notes.append(f"{where} has columns that were not read: {', '.join(sorted(columns))}")
    return operations
