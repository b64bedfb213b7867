"""An observation's value and unit, as senders write them."""

import re
from functools import lru_cache
from typing import NamedTuple

from ...schemas.checks import MAX_TEXT_LENGTH
from ...schemas.record import InvalidInput
from .codes import as_mdc
from .message import Segment

_NUMBER = re.compile(r"(<=?|>=?|=)?\s*([+-]?(?:\d{1,12}(?:[.,]\d*)?|\.\d+)(?:[eE][+-]?\d\d?)?)", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")

_MDC_UNITS = {
    "266016": "mmHg", "265987": "kPa", "264864": "/min", "264896": "/min", "264928": "/min", "262688": "%",
    "263441": "cm", "263424": "m", "263520": "in", "263875": "kg", "263872": "g", "263904": "lb",
    "268192": "Cel", "266560": "degF", "263762": "mL", "262656": "1",
}  # fmt: skip


class Number(NamedTuple):
    """A numeric value, with the `<` or `>` that came before it if it is only a limit."""

    value: float
    comparator: str = ""


def value_text(row: Segment) -> str:
    """A row's value (OBX-5) as text, cut short if it is very long.

    A structured number (SN) such as `>^7` or `^140^/^90` reads as it would be typed.
    """
    raw = row.raw(5)
    if "^" in raw and row.raw(2) in ("SN", "NM"):
        text = " ".join(row.repeats(5, 4)[0]).strip()
    else:
        text = row.text(5)
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:MAX_TEXT_LENGTH]}..."  # a report or a waveform


@lru_cache(maxsize=4096)
def number(text: str) -> Number:
    """Read a number with a decimal point or comma. One such as `1,200` could be either, and is refused."""
    match = _NUMBER.fullmatch(text)
    if match is None:
        if not text.strip("*-? "):
            raise InvalidInput("no-value", "it has no value")
        raise InvalidInput("not-a-number", f"{text[:40]!r} is not a number")
    if _THOUSANDS.fullmatch(match[2]):
        raise InvalidInput("ambiguous-number", f"the comma in {match[2]} could mark thousands or decimals")
    return Number(float(match[2].replace(",", ".")), (match[1] or "").strip("="))


def unit_text(segment: Segment, field: int) -> str:
    """The unit in this field, in letters even if it came as an MDC code."""
    raw = segment.raw(field)
    power = re.match(r"x?10\^\d+/\w+", raw)  # an unescaped caret, which is common here
    if power:
        return power[0]
    code = segment.text(field)
    return _MDC_UNITS.get(as_mdc(code), code) or segment.text(field, 2)
