"""One file's table under periop's field names. Every cell that cannot be read is rejected as it is met."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from math import nan
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ....models.inputs import Floats
from ....schemas.checks import EARLIEST, MAX_CLOCK_LEAD
from ....schemas.record import InvalidInput
from ...clinical_spellings import YES_OR_NO
from ...measures import in_standard_unit
from ...tabular import Column, read_table
from ...tabular.cells import name_key
from ..intake import FileRow, Intake
from .mapping import FIELDS, OPEN_FIELDS, Mapping, TableMapping

_WHOLE = re.compile(r"(?<=\d)\.0$")
"""The `.0` that a whole number gains in a column of floats."""
_ROUNDED = re.compile(r"\d[.,]\d+E\+\d+", re.IGNORECASE)
"""What a spreadsheet makes of a long id, such as `1.23457E+11`."""


class Sheet:
    """One file of one of a hospital's tables, read a field at a time.

    A field that the file does not have reads as a gap in every row. An index counts records from 0, whereas a
    row is numbered as a spreadsheet shows it.
    """

    def __init__(self, path: Path, name: str, layout: TableMapping, mapping: Mapping, intake: Intake) -> None:
        self.name = name
        self.layout = layout
        self.intake = intake
        self.zone = layout.timezone or mapping.timezone
        expected = [
            column for field in FIELDS[name] for column in _column_names(layout.columns.get(field, field))
        ]
        dialect = replace(mapping.format, sheet=layout.sheet or mapping.format.sheet)
        self.table = read_table(path, expected, dialect)
        self.columns = {field: field for field in self._fields_in_header()} | layout.columns
        """For each field that the file has, its column or pair of columns."""
        self.faulty: set[int] = set()
        """Rows that already have a rejection."""
        self._read: set[str] = set()
        intake.reject(*self.table.skipped)
        if not len(self):
            intake.notes.append(f"{path} has no rows")

    def _fields_in_header(self) -> list[str]:
        """The fields that have a column of their own name, unless the mapping has a use for that column."""
        taken = {
            name_key(column) for columns in self.layout.columns.values() for column in _column_names(columns)
        }
        prefixes = OPEN_FIELDS.get(self.name, ())
        fields = [field for field in FIELDS[self.name] if field in self.table]
        fields += [column.lower() for column in self.table.names if column.lower().startswith(prefixes)]
        return [field for field in fields if name_key(field) not in taken]

    def __contains__(self, field: str) -> bool:
        return field in self.columns

    def __len__(self) -> int:
        return len(self.table)

    def require(self, *fields: str) -> None:
        """Refuse the file unless it has at least one of these fields."""
        if not any(field in self for field in fields):
            advice = f"name it under [{self.name}.columns] in the mapping"
            raise InvalidInput(
                "bad-table", f"{self.table.file} has no column for {' or '.join(fields)}: {advice}"
            )

    def unread(self) -> set[str]:
        """The names of the columns that no field has been read from so far."""
        return {name for name in self.table.names if name and name_key(name) not in self._read}

    def place(self, index: int) -> FileRow:
        """The file and row of the record at this index."""
        return self.table.file, int(self.table.rows[index])

    def reject(self, indices: Iterable[int], cause: str) -> None:
        """Report each of these records to the intake, with the same cause."""
        for index in indices:
            self.intake.reject(self.table.fault(index, cause))
            self.faulty.add(int(self.table.rows[index]))

    def reject_gaps(self, indices: Iterable[int], field: str) -> None:
        """Reject records for lacking a field, except those that already have a rejection."""
        unreported = [index for index in indices if self.table.rows[index] not in self.faulty]
        self.reject(unreported, f"the row has no {field}")

    def coded(self, field: str) -> tuple[list[str | None], NDArray[np.int32]]:
        """The distinct texts, translated, and each row's place among them. `""` is one to leave out."""
        if field not in self:
            return [None], np.zeros(len(self), np.int32)
        texts, codes = self.table.coded(self._column(field), verbatim=field in ("analyte", "unit"))
        words = {word.casefold(): meaning for word, meaning in self.layout.values.get(field, {}).items()}
        return [text and words.get(text.casefold(), text) for text in texts], codes

    def texts(self, field: str) -> list[str | None]:
        """Each row's text, translated as the mapping says. None is a gap, and `""` is one to leave out."""
        texts, codes = self.coded(field)
        return [texts[code] for code in codes.tolist()]

    def blank(self, field: str) -> list[bool]:
        """For each row, whether the table has the field and the row leaves it empty."""
        if field not in self:
            return [False] * len(self)
        columns = [self.table.texts(column) for column in _column_names(self.columns[field])]
        return [not any(cells) for cells in zip(*columns, strict=True)]

    def ids(self, field: str) -> tuple[list[str | None], NDArray[np.int32]]:
        """`coded` for a column of ids. `123.0` is `123`, and an id that has lost digits refuses the file."""
        texts, codes = self.coded(field)
        for code, text in enumerate(texts):
            if text and _ROUNDED.fullmatch(text):
                fault = self.table.fault(int((codes == code).argmax()), f"{field} {text} has lost digits")
                raise InvalidInput("bad-cell", f"{fault}: export it again, without a spreadsheet in between")
        return [text and _WHOLE.sub("", text) for text in texts], codes

    def choices(self, field: str, meanings: dict[str, Any]) -> list[Any]:
        """What each row's word means, looked up in `meanings` by its `name_key`.

        It is None for a gap, and for any other word, whose rows are rejected.
        """
        texts, codes = self.coded(field)
        chosen = [meanings.get(name_key(_WHOLE.sub("", text))) if text else None for text in texts]
        for code, text in enumerate(texts):
            if text and chosen[code] is None:
                advice = f"translate it under [{self.name}.values.{_quoted(field)}]"
                self.reject(np.flatnonzero(codes == code), f"{field} {text[:40]!r} is not known: {advice}")
        return [chosen[code] for code in codes.tolist()]

    def flags(self, field: str) -> list[bool | None]:
        """Each row's yes or no. It is None where the row says neither."""
        return self.choices(field, YES_OR_NO)

    def numbers(self, field: str, wanted: NDArray[np.bool_] | None = None) -> Floats:
        """Each row's number, NaN where it has none. Only the `wanted` rows are rejected for holding text."""
        if field not in self:
            return np.full(len(self), nan)
        values, faults = self.table.numbers(self._column(field))
        if wanted is not None:
            faults = [fault for fault in faults if wanted[self.table.rows.searchsorted(fault.row)]]
        return self._accepted(Column(values, faults))

    def measures(self, field: str) -> Floats:
        """Each row's number, converted from the mapping's unit to the field's standard one."""
        values = self.numbers(field)
        unit = self.unit_of(field)
        try:
            return in_standard_unit(field, values, unit)
        except InvalidInput as error:
            raise InvalidInput("bad-setting", f"in [{self.name}.units], {error}") from None

    def unit_of(self, name: str) -> str | None:
        """The unit that the mapping gives for a field, channel, analyte or drug, if it gives one."""
        for key, unit in self.layout.units.items():
            if name_key(key) == name_key(name):
                return unit
        return None

    def times(self, field: str, *, end_of_day: bool = False) -> Floats:
        """Each row's time in UTC milliseconds, NaN where it has none or an impossible one.

        With `end_of_day`, a date with no time is its last moment.
        """
        if field not in self:
            return np.full(len(self), nan)
        self._read.update(map(name_key, _column_names(self.columns[field])))
        times = self._accepted(self.table.times(self.columns[field], self.zone, end_of_day=end_of_day))
        impossible = (times < EARLIEST) | (times > self.intake.now + MAX_CLOCK_LEAD)
        self.reject(np.flatnonzero(impossible), f"{field} is in the future, or before 1970")
        return np.where(impossible, nan, times)

    def _column(self, field: str) -> str:
        """The name of the field's one column, which from now on counts as read."""
        column = self.columns[field]
        if not isinstance(column, str):
            raise InvalidInput(
                "bad-setting", f"[{self.name}.columns] gives {field} two columns: only a time can"
            )
        self._read.add(name_key(column))
        return column

    def _accepted(self, column: Column) -> Floats:
        """The column's values, once its faults have been reported."""
        self.intake.reject(*column.faults)
        self.faulty.update(fault.row for fault in column.faults)
        return column.values


def files_by_table(paths: Iterable[Path], mapping: Mapping, intake: Intake) -> dict[str, list[Path]]:
    """The files of each table, picked by their names.

    A file that is none of the tables is refused if the user named it, and noted if it was only in a folder.
    """
    named = {path.resolve(): path for path in paths}
    files = {file.resolve(): file for path in named.values() for file in _files(path)}
    found = {}
    for name, layout in mapping.layouts():
        pattern = (layout.file or f"{name}*").lower()
        found[name] = [file for file in files.values() if fnmatchcase(file.name.lower(), pattern)]
        if name == "cases" and not found[name]:
            raise InvalidInput(
                "bad-file", f"no file is named {pattern}: set file under [cases] in the mapping"
            )
        if getattr(mapping, name) and not found[name]:
            # An operation cannot be added to later, so it must not be archived without one of its tables.
            raise InvalidInput("bad-file", f"the mapping has [{name}], but no file is named {pattern}")
    for resolved, file in files.items():
        if any(file in matched for matched in found.values()):
            continue
        if resolved in named:
            raise InvalidInput("bad-file", f"{file} is none of the tables: set its file in the mapping")
        intake.notes.append(f"{file} was not read: it is none of the tables")
    return found


def _files(path: Path) -> Iterator[Path]:
    """The files in a folder, or the one file that is named.

    The mapping, hidden files and a spreadsheet's lock files are left out, as a shell's `*` may name them too.
    """
    files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
    for file in files:
        if file.suffix.lower() != ".toml" and not file.name.startswith((".", "~$")):
            yield file


def _column_names(columns: str | tuple[str, str]) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else columns


def _quoted(field: str) -> str:
    """The field as a key in TOML, where a colon needs quotes."""
    return f'"{field}"' if ":" in field else field
