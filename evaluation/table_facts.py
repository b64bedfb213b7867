"""A table's columns as the stream's facts, so that a bundle trained on a table can score live."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from ..feeds.tabular import Table
from ..feeds.tabular.cells import name_key
from ..models.inputs import FactValue
from ..schemas.record import InvalidInput
from ..schemas.units import ANALYTES, PATIENT_LIMITS, SAME_ANALYTE, plain_name, standard_lab, within
from .input_spec import ORDERED, is_race, refuse_race
from .table_layout import TableFactor, TableLayout

MOST_IMPLAUSIBLE = 0.2
"""The stream would refuse such values, so they are missing. More than this share means a wrong unit."""

_LIMITS = {**PATIENT_LIMITS, "asa": (1, 6), "incision_grade": (1, 4), "bmi": (5, 250)}
_TEXTS = (
    "sex",
    "urgency",
    "team",
    "anaesthesia",
    "position",
    "approach",
    "magnitude",
    "procedure",
    "classes",
)
_PREFIXES = ("has", "measure", "grade", "lab", "dose", "fluid")
_PLAIN = (*_LIMITS, *_TEXTS, "emergency")
_BY_COLUMN = {name_key(fact): fact for fact in _PLAIN} | {"age": "age_years", "gender": "sex"}
_BY_COLUMN |= dict.fromkeys(("asaclass", "asagrade", "asaps", "asascore", "asastatus"), "asa")
_ROMAN = {numeral: float(n) for n, numeral in enumerate(("i", "ii", "iii", "iv", "v", "vi"), 1)}
_KNOWN_WORDS = {**ORDERED, "sex": ("female", "male", "other")}
_SEXES = {"f": "female", "m": "male"}

FactValues = list[FactValue | None]


class FactColumn(NamedTuple):
    """One column read as a fact: a value or None for each row, and how many were implausible."""

    entry: TableFactor
    fact: str
    values: FactValues
    implausible: int

    @property
    def stands_in(self) -> bool:
        """Whether its values stand for bands of a number, and were not measured."""
        return bool(self.entry.grades and self.entry.cuts)


def fact_columns(table: Table, layout: TableLayout) -> list[FactColumn]:
    """Read the columns that the layout lists as factors, or else every column that can be one.

    The label, the patient, the date and race never can.
    """
    roles = {name_key(name) for name in (layout.label, layout.patient, layout.date) if name}
    entries = [TableFactor(entry) if isinstance(entry, str) else entry for entry in layout.factors]
    for entry in entries:
        refuse_race(entry.column)
        refuse_race(entry.fact or "")
        if name_key(entry.column) in roles:
            raise InvalidInput(
                "leak", f"{entry.column} is the label, patient or date, and cannot be a factor"
            )
    others = [name for name in table.names if name and name_key(name) not in roles and not is_race(name)]
    without = set(map(name_key, layout.without))
    if not entries:
        entries = [TableFactor(name) for name in others]
    return [_read(table, entry) for entry in entries if name_key(entry.column) not in without]


def _read(table: Table, entry: TableFactor) -> FactColumn:
    """One column as words or as numbers, whichever its fact takes."""
    fact = _fact(table, entry)
    meanings = _meanings(entry)
    if fact == "asa" and not entry.grades:
        meanings = _ROMAN | meanings
    texts, codes = table.coded(entry.column)
    if entry.grades:
        listed = [text is None or _spelling(text) in meanings for text in texts]
        _refuse_others(table, entry, listed, entry.grades)

    if fact in _TEXTS or fact.startswith("grade:"):
        words = [_word(fact, text, meanings) for text in texts]
        known = _KNOWN_WORDS.get(fact)
        if known and not entry.grades:
            _refuse_others(table, entry, [word is None or word in known for word in words], known)
        return FactColumn(entry, fact, [words[code] for code in codes.tolist()], implausible=0)

    explained = {text: meanings[_spelling(text)] for text in texts if text and _spelling(text) in meanings}
    if any(isinstance(meaning, str) for meaning in explained.values()):
        advice = f"give {entry.column} cuts with its grades, or numbers as its values"
        raise InvalidInput("bad-setting", f"{fact} is a number: {advice}")
    cells = zip(codes.tolist(), _other_numbers(table, entry, fact, explained), strict=True)
    numbers = [float(explained.get(texts[code] or "", number)) for code, number in cells]
    if entry.grades:
        values: FactValues = [number if number == number else None for number in numbers]
        return FactColumn(entry, fact, values, implausible=0)
    return _plausible(table, entry, fact, numbers)


def _other_numbers(table: Table, entry: TableFactor, fact: str, explained: Iterable[str]) -> list[float]:
    """Each cell of the column as a flag or a number, with NaN for the texts that are `explained`."""
    # What the configuration explains is hidden from the reader, which then reports only the rest.
    dialect = msgspec.structs.replace(table.dialect, missing=(*table.dialect.missing, *explained))
    rest = replace(table, dialect=dialect)
    column = rest.flags(entry.column)
    is_flag = fact.startswith("has:") or fact == "emergency"
    if column.faults and not is_flag:
        column = rest.numbers(entry.column)
    if column.faults:
        raise InvalidInput("bad-cell", f"{column.faults[0]}: list it under values, grades or missing")
    numbers: list[float] = column.values.tolist()
    return numbers


def _refuse_others(table: Table, entry: TableFactor, allowed: Sequence[bool], known: Sequence[str]) -> None:
    """Refuse a column that holds a text which is not allowed, and name a row that has it.

    `allowed` has a flag for each of the column's distinct texts.
    """
    if not all(allowed):
        texts, codes = table.coded(entry.column)
        code = allowed.index(False)
        cause = f"{entry.column} {texts[code]!r} is not one of {', '.join(known)}"
        fault = table.fault(int((codes == code).argmax()), cause)
        raise InvalidInput("bad-cell", f"{fault}: list it under values or missing")


def _fact(table: Table, entry: TableFactor) -> str:
    """The stream's name for a column: as the layout states it, or else from its heading and contents."""
    if entry.fact:
        return _stated_fact(entry.fact)
    if name_key(entry.column) in _BY_COLUMN:
        return _BY_COLUMN[name_key(entry.column)]
    prefix = "measure" if _is_numeric(table, entry) else "grade"
    return f"{prefix}:{plain_name(entry.column)}"


def _stated_fact(fact: str) -> str:
    """A fact that the layout names, in the stream's spelling. One that the stream lacks is refused."""
    prefix, _, name = fact.partition(":")
    if fact not in _PLAIN and not (name and prefix in _PREFIXES):
        known = ", ".join([*_PLAIN, *(f"{other}:NAME" for other in _PREFIXES)])
        raise InvalidInput("bad-setting", f"the stream has no fact {fact}, only {known}")
    if prefix == "lab" and "[" not in name:
        return "lab:" + SAME_ANALYTE.get(plain_name(name), plain_name(name))
    if prefix in ("has", "measure", "grade"):
        return f"{prefix}:{plain_name(name)}"
    return fact


def _is_numeric(table: Table, entry: TableFactor) -> bool:
    """Whether the layout gives a column numbers, or else its cells are all flags or mostly numbers."""
    if entry.cuts or entry.grades or entry.values:
        return bool(entry.cuts) or any(not isinstance(value, str) for value in entry.values.values())
    given = len(table) - table.texts(entry.column).count(None)
    return not table.flags(entry.column).faults or len(table.numbers(entry.column).faults) < given / 2


def _spelling(text: str) -> str:
    """A text without its case or spaces, for looking it up."""
    return "".join(text.casefold().split())


def _level(text: str) -> str:
    """A text as the name of a level. One that has no plain name, such as `++`, stays as it is."""
    return plain_name(text) or text


def _meanings(entry: TableFactor) -> dict[str, float | str]:
    """What each text that the layout lists stands for, by its `_spelling`.

    With cuts, a grade stands for a number inside its band.
    """
    meanings: Sequence[float | str] = entry.grades
    if entry.grades and entry.cuts:
        meanings = (entry.cuts[0] - 1, *entry.cuts)
    elif entry.grades and len(set(map(_level, entry.grades))) < len(entry.grades):
        raise InvalidInput("bad-setting", f"the grades of {entry.column} differ only in signs: give cuts too")
    spelled = zip([*entry.grades, *entry.values], [*meanings, *entry.values.values()], strict=True)
    return {_spelling(text): meaning for text, meaning in spelled}


def _word(fact: str, text: str | None, meanings: dict[str, float | str]) -> FactValue | None:
    """A cell as the stream would say it: a word, a set of classes, or None if it is unknown."""
    if text is None:
        return None
    meant = str(meanings.get(_spelling(text), text))
    if fact == "classes":
        return frozenset(filter(None, map(plain_name, meant.split(";"))))
    word = _level(meant)
    if word == "unknown":
        return None
    return _SEXES.get(word, word) if fact == "sex" else word


def _plausible(table: Table, entry: TableFactor, fact: str, numbers: Sequence[float]) -> FactColumn:
    """A column's numbers in the standard unit, with the implausible ones missing.

    The column is refused if those are more than `MOST_IMPLAUSIBLE` of them.
    """
    standard = _standardiser(entry, fact)
    causes = {}
    distinct: dict[float, float] = {}
    for number in {number for number in numbers if number == number}:
        try:
            distinct[number] = standard(number)
        except InvalidInput as why:
            if why.reason != "implausible":
                raise
            causes[number] = why.message
    refused = [index for index, number in enumerate(numbers) if number in causes]
    if len(refused) > MOST_IMPLAUSIBLE * sum(number == number for number in numbers):
        fault = table.fault(refused[0], causes[numbers[refused[0]]])
        advice = f"is {entry.column} in another unit, or is that a code for missing?"
        raise InvalidInput("bad-cell", f"{fault}, and {len(refused) - 1:,} more like it: {advice}")
    return FactColumn(entry, fact, [distinct.get(number) for number in numbers], len(refused))


def _standardiser(entry: TableFactor, fact: str) -> Callable[[float], float]:
    """A function that puts a value in the fact's standard unit, and refuses one that is implausible."""
    analyte = plain_name((entry.fact or "").removeprefix("lab:"))
    if fact.startswith("lab:") and analyte in ANALYTES:
        return lambda value: standard_lab(analyte, value, entry.unit or ANALYTES[analyte].unit)[1]
    if entry.unit:
        raise InvalidInput("unknown-unit", f"{fact} is not a listed analyte: give {entry.column} no unit")
    if fact in _LIMITS:
        low, high = _LIMITS[fact]
        return lambda value: within(fact, value, low, high)
    return float
