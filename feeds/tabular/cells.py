"""How numbers, yes and no, and gaps are spelled."""

import re
import unicodedata
from math import isfinite
from typing import Literal

from msgspec import Struct

from ...schemas.units import plain_name
from ..clinical_spellings import YES_OR_NO

DecimalMark = Literal[".", ","]
DateOrder = Literal["day-first", "month-first"]

MISSING = frozenset({"na", "n/a", "#n/a", "nan", "null", "\\n", "-", "\N{EN DASH}", "."})
"""Words for a gap, in any letter case. `None` is not among them: it is a grade in many clinical tables."""
FLAGS = {word: float(yes) for word, yes in YES_OR_NO.items()} | {"1.0": 1, "1,0": 1, "0.0": 0, "0,0": 0}

_NUMBERS: dict[DecimalMark, re.Pattern[str]] = {
    ".": re.compile(r"[+-]?(?:[1-9]\d{0,2}(?:[, ']\d{3})+|\d+|(?=\.\d))(?:\.\d*)?(?:[eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(?:[1-9]\d{0,2}(?:[. ']\d{3})+|\d+|(?=,\d))(?:,\d*)?(?:[eE][+-]?\d+)?"),
}
_AS_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
"""For each decimal mark, what drops the thousands separators and leaves a point."""


class Dialect(Struct, frozen=True, forbid_unknown_fields=True):
    """What a file may not show by itself. Most files need none of it."""

    encoding: str = "utf-8-sig"
    sheet: str | None = None
    decimal: DecimalMark | None = None
    dates: DateOrder | None = None
    missing: tuple[str, ...] = ()
    """More words or codes that mean no value, such as `Not Specified` or `-1`."""


def name_key(name: str) -> str:
    """The form in which names are compared, so that `Case ID`, `case_id` and `CaseId` name one column."""
    return plain_name(unicodedata.normalize("NFKC", name)).replace("_", "")


def number_readings(cell: str) -> dict[DecimalMark, float]:
    """What the cell means under each decimal mark that makes it a number."""
    if not cell.isascii() and any(character.isdigit() and not character.isdecimal() for character in cell):
        return {}  # normalising would turn a raised or lowered figure into one more digit
    cell = unicodedata.normalize("NFKC", cell)
    cell = cell.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    readings: dict[DecimalMark, float] = {}
    for mark, pattern in _NUMBERS.items():
        if pattern.fullmatch(cell):
            value = float(cell.translate(_AS_PYTHON[mark]))
            if isfinite(value):
                readings[mark] = value
    return readings
