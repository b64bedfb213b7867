"""An observation's value and unit, as senders write them."""

import re
from functools import lru_cache
from typing import NamedTuple

from ...schemas.record import InvalidInput
from ...schemas.units import plain_unit
from .codes import as_mdc
from .message import Segment

_NUMBER = re.compile(r"(<=?|>=?|=)?\s*([+-]?(?:\d{1,12}(?:[.,]\d*)?|\.\d+)(?:[eE][+-]?\d\d?)?)", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")

_MDC_UNITS = {
    "266016": "mmHg", "265987": "kPa", "264864": "/min", "264896": "/min", "264928": "/min", "262688": "%",
    "263441": "cm", "263424": "m", "263520": "in", "263875": "kg", "263872": "g", "263904": "lb",
    "268192": "Cel", "266560": "degF", "263762": "mL", "262656": "1",
}  # fmt: skip

_PRESSURE: dict[str, float] = {"mmhg": 1, "mm(hg)": 1, "torr": 1, "kpa": 1 / 0.133322}
_RATE = dict.fromkeys(("/min", "1/min", "min-1", "bpm", "rpm", "beats/min", "beat/min", "breaths/min"), 1.0)
_FAHRENHEIT = frozenset({"[degf]", "degf", "°f", "f"})
_UNSTATED: dict[str, float] = {"1": 1}
"""A monitor may leave a unit out where any other unit would make the value implausible."""

_FACTORS: dict[str, dict[str, float]] = {
    **{f"{by}_{part}": _PRESSURE | _UNSTATED for by in ("nibp", "art") for part in ("sys", "dia", "mean")},
    **dict.fromkeys(("heart_rate", "pulse", "resp_rate"), _RATE | _UNSTATED),
    "spo2": {"%": 1.0} | _UNSTATED,
    "fio2": {"%": 0.01} | _UNSTATED,
    "etco2": _PRESSURE,
    "temperature": dict.fromkeys(("cel", "degc", "°c", "c"), 1.0) | _UNSTATED,
    "height_cm": {"cm": 1, "m": 100, "[in_i]": 2.54, "[in_us]": 2.54, "in": 2.54},
    "weight_kg": {"kg": 1.0, "g": 1e-3, "[oz_av]": 0.028349523125, "oz": 0.028349523125}
    | dict.fromkeys(("[lb_av]", "lb", "lbs"), 0.45359237),
    "age_years": dict.fromkeys(("a", "y", "yr", "years"), 1.0) | {"mo": 1 / 12, "d": 1 / 365.25},
    "volume_ml": {"ml": 1, "cc": 1, "l": 1e3},
}


class Number(NamedTuple):
    value: float
    comparator: str = ""


def value_text(row: Segment) -> str:
    """OBX-5. A structured number (SN) such as `>^7` or `^140^/^90` reads as it would be typed."""
    raw = row.raw(5)
    if "^" in raw and row.raw(2) in ("SN", "NM"):
        return " ".join(row.repeats(5, 4)[0]).strip()
    return row.text(5)


@lru_cache(maxsize=4096)
def number(text: str) -> Number:
    match = _NUMBER.fullmatch(text)
    if match is None:
        if not text.strip("*-? "):
            raise InvalidInput("no-value", "it has no value")
        raise InvalidInput("not-a-number", f"{text[:40]!r} is not a number")
    if _THOUSANDS.fullmatch(match[2]):
        raise InvalidInput("ambiguous-number", f"the comma in {match[2]} could mark thousands or decimals")
    return Number(float(match[2].replace(",", ".")), (match[1] or "").strip("="))


def unit_text(segment: Segment, field: int) -> str:
    """A coded unit in letters."""
    raw = segment.raw(field)
    if power := re.match(r"x?10\^\d+/\w+", raw):  # an unescaped caret, which is common here
        return power[0]
    code = segment.text(field)
    return _MDC_UNITS.get(as_mdc(code), code) or segment.text(field, 2)


def converted(name: str, value: float, unit: str) -> float:
    """A channel or body measurement in its standard unit. A site's own channel is left as it came."""
    factors, given = _FACTORS.get(name), plain_unit(unit)
    if factors is None:
        return value
    if given in factors:
        return value if factors[given] == 1 else round(value * factors[given], 4)
    if name == "temperature" and given in _FAHRENHEIT:
        return round((value - 32) / 1.8, 4)
    accepted = ", ".join(spelling for spelling in factors if spelling != "1")
    raise InvalidInput("unknown-unit", f"{name} came in {unit[:40]!r}; it is accepted in {accepted}")
