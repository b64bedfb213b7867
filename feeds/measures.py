"""Monitor channels and body measurements, from the units that senders and files use."""

import numpy as np
from numpy.typing import NDArray

from ..models.inputs import Floats
from ..schemas.record import InvalidInput
from ..schemas.units import plain_unit

_PRESSURE: dict[str, float] = {"mmhg": 1, "mm(hg)": 1, "torr": 1, "kpa": 1 / 0.133322}
_RATE = dict.fromkeys(("/min", "1/min", "min-1", "bpm", "rpm", "beats/min", "beat/min", "breaths/min"), 1.0)
_FAHRENHEIT = frozenset({"[degf]", "degf", "°f", "f", "℉"})
_UNSTATED: dict[str, float] = {"1": 1}
"""A monitor may leave a unit out where any other unit would make the value implausible."""

_FACTORS: dict[str, dict[str, float]] = {
    **{f"{by}_{part}": _PRESSURE | _UNSTATED for by in ("nibp", "art") for part in ("sys", "dia", "mean")},
    **dict.fromkeys(("heart_rate", "pulse", "resp_rate"), _RATE | _UNSTATED),
    "spo2": {"%": 1.0} | _UNSTATED,
    "fio2": {"%": 0.01} | _UNSTATED,
    "etco2": _PRESSURE,
    "temperature": dict.fromkeys(("cel", "degc", "°c", "c", "℃"), 1.0) | _UNSTATED,
    "height_cm": {"cm": 1, "m": 100, "[in_i]": 2.54, "[in_us]": 2.54, "in": 2.54},
    "weight_kg": {"kg": 1.0, "g": 1e-3, "[oz_av]": 0.028349523125, "oz": 0.028349523125}
    | dict.fromkeys(("[lb_av]", "lb", "lbs"), 0.45359237),
    "age_years": dict.fromkeys(("a", "y", "yr", "years"), 1.0) | {"mo": 1 / 12, "d": 1 / 365.25},
    "volume_ml": {"ml": 1, "cc": 1, "l": 1e3},
}
"""For each measurement, the units that it may come in, and what to multiply by to reach the standard one."""


def converted(name: str, value: float, unit: str) -> float:
    """A channel or body measurement in its standard unit. A site's own channel is left as it came."""
    factors = _FACTORS.get(name)
    given = plain_unit(unit)
    if factors is None:
        return value
    if given in factors:
        return value if factors[given] == 1 else round(value * factors[given], 4)
    if name == "temperature" and given in _FAHRENHEIT:
        return round((value - 32) / 1.8, 4)
    accepted = ", ".join(spelling for spelling in factors if spelling != "1")
    raise InvalidInput("unknown-unit", f"{name} came in {unit[:40]!r}; it is accepted in {accepted}")


def in_standard_unit(name: str, values: Floats, unit: str | None) -> Floats:
    """`converted` for a whole column. With no unit, it is taken to be in the standard one."""
    if unit is None:
        return values
    distinct, codes = np.unique(values, return_inverse=True)
    return np.array([converted(name, value, unit) for value in distinct.tolist()], np.float64)[codes]


def as_float32(values: Floats) -> NDArray[np.float32]:
    """The values as the journal holds them. One that is too large stays finite, and so implausible."""
    return values.clip(-3e38, 3e38).astype(np.float32)
