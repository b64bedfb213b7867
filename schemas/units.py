"""Standard units, and the ranges outside which a reading is an artefact. An unknown unit is refused."""

import re
from functools import lru_cache
from typing import NamedTuple

from .record import InvalidInput

CHANNEL_LIMITS = {
    "nibp_sys": (30, 300), "nibp_dia": (10, 200), "nibp_mean": (15, 250),
    "art_sys": (30, 300), "art_dia": (10, 200), "art_mean": (15, 250),
    "heart_rate": (15, 300), "pulse": (15, 300), "spo2": (30, 100),
    "temperature": (15, 45), "resp_rate": (1, 120), "etco2": (1, 150),
    "fio2": (0.15, 1), "gcs": (3, 15), "weight_kg": (0.2, 650),
}  # fmt: skip
OTHER_CHANNEL_LIMITS = (-1e6, 1e6)

PATIENT_LIMITS = {"age_years": (0, 125), "height_cm": (30, 250), "weight_kg": (0.2, 650)}


class Analyte(NamedTuple):
    """A laboratory test's standard unit, and the range of plausible results in that unit."""

    unit: str
    low: float
    high: float
    factors: dict[str, float] = {}
    """What to multiply by, from each other accepted unit."""


_ION = {"meq/l": 1.0}
_CELLS = {"10*3/ul": 1.0, "/ul": 1e-3}
_ENZYME = {"ukat/l": 60.0}
_GAS = {"kpa": 1 / 0.13332}
_TROPONIN = {"ng/ml": 1.0, "ng/l": 1e-3}

ANALYTES = {
    "albumin": Analyte("g/L", 5, 80, {"g/dl": 10}),
    "alp": Analyte("U/L", 1, 20_000, _ENZYME),
    "alt": Analyte("U/L", 1, 50_000, _ENZYME),
    "aptt": Analyte("s", 5, 400),
    "ast": Analyte("U/L", 1, 50_000, _ENZYME),
    "base_excess": Analyte("mmol/L", -45, 45, _ION),
    "bicarbonate": Analyte("mmol/L", 1, 70, _ION),
    "bilirubin": Analyte("umol/L", 0.5, 2_000, {"mg/dl": 17.1}),
    "bun": Analyte("mmol/L", 0.1, 120, {"mg/dl": 0.357}),
    "cholesterol": Analyte("mmol/L", 0.3, 40, {"mg/dl": 0.02586}),
    "creatinine": Analyte("umol/L", 5, 3_500, {"mg/dl": 88.4, "mmol/l": 1e3}),
    "egfr": Analyte("mL/min/1.73m2", 0.5, 1_000),
    "glucose": Analyte("mmol/L", 0.3, 120, {"mg/dl": 0.05551}),
    "haematocrit": Analyte("%", 5, 80, {"l/l": 100}),
    "haemoglobin": Analyte("g/L", 15, 260, {"g/dl": 10, "mmol/l": 16.1}),
    "inr": Analyte("1", 0.4, 20),
    "lactate": Analyte("mmol/L", 0.1, 45, {"mg/dl": 0.111}),
    "magnesium": Analyte("mmol/L", 0.1, 15, {"mg/dl": 0.4114, "meq/l": 0.5}),
    "pco2": Analyte("mmHg", 5, 250, _GAS),
    "ph": Analyte("1", 6.3, 8, {"ph": 1}),
    "platelets": Analyte("10*9/L", 1, 4_000, _CELLS),
    "po2": Analyte("mmHg", 10, 800, _GAS),
    "potassium": Analyte("mmol/L", 1, 14, _ION),
    "prothrombin": Analyte("%", 1, 250),
    "rdw": Analyte("%", 5, 50),
    "sao2": Analyte("%", 10, 100),
    "sodium": Analyte("mmol/L", 90, 210, _ION),
    "troponin_i": Analyte("ug/L", 0, 2_000, _TROPONIN),
    "troponin_t": Analyte("ug/L", 0, 200, _TROPONIN),
    "urea": Analyte("mmol/L", 0.1, 120, {"mg/dl": 0.1665}),
    "wbc": Analyte("10*9/L", 0.01, 800, _CELLS),
}

SAME_ANALYTE = {"bun": "urea"}
"""Urea nitrogen and urea differ by mass, but are one quantity in mmol/L."""

_SPELLINGS = {
    "": "1", "mcg": "ug", "mm[hg]": "mmhg", "iu/l": "u/l", "[iu]/l": "u/l", "sec": "s", "[ph]": "ph",
    "giga.l-1": "10*9/l", "k/ul": "10*3/ul", "1000/ul": "10*3/ul", "/mm3": "/ul", "cells/ul": "/ul",
    "ml/min/{1.73_m2}": "ml/min/1.73m2", "iu": "u", "[iu]": "u", "unit": "u", "units": "u",
}  # fmt: skip

_DOSE_UNITS = {
    "g": ("mg", 1e3), "mg": ("mg", 1.0), "ug": ("mg", 1e-3), "ng": ("mg", 1e-6),
    "ml": ("mL", 1.0), "l": ("mL", 1e3), "u": ("U", 1.0), "mmol": ("mmol", 1.0),
}  # fmt: skip

MORPHINE_EQUIVALENTS = {
    "morphine": 1.0, "fentanyl": 100.0, "sufentanil": 1000.0, "alfentanil": 10.0, "hydromorphone": 6.7,
    "oxycodone": 1.0, "pethidine": 0.13, "tramadol": 0.1,
}  # fmt: skip
"""Rough intravenous potency, only to sum opioids into one model input: not for prescribing. Remifentanil
wears off within minutes, so it stays an input of its own."""

_SALT = re.compile(r"_(citrate|sulfate|sulphate|hydrochloride|hcl)$")
_SAME_OPIOID = {"meperidine": "pethidine"}
_INTRAVENOUS = re.compile(r"(iv(p|pb)?|i_v)(_.*)?|intravenous.*")


@lru_cache(maxsize=4096)
def plain_name(text: str) -> str:
    """A name in lower case with underscores: `Heart Failure` and `heart-failure` are `heart_failure`."""
    return re.sub(r"\W+", "_", text.strip().lower()).strip("_")


@lru_cache(maxsize=1024)
def plain_unit(unit: str) -> str:
    """A unit as the tables here spell it: `mcg` and `µg` are both `ug`, and no unit at all is `1`."""
    unit = unit.lower().replace(" ", "")
    unit = re.sub(r"[µμ]|mc(?=[lg])", "u", unit)
    unit = unit.replace("^", "*").removeprefix("x")
    if unit in _SPELLINGS:
        return _SPELLINGS[unit]
    without_annotations = re.sub(r"\{.*?\}", "", unit)
    return without_annotations or "1"


def within(name: str, value: float, low: float, high: float, unit: str = "") -> float:
    """Return the value, or refuse it as implausible if it is NaN or outside `low` to `high` inclusive."""
    if not low <= value <= high:
        raise InvalidInput("implausible", f"{name} {value:g} is outside {low:g} to {high:g} {unit}".strip())
    return value


def standard_lab(analyte: str, value: float, unit: str) -> tuple[str, float, str]:
    """A result's name, value and unit, in its analyte's standard unit.

    An analyte that is not listed keeps the unit it came in.
    """
    name = plain_name(analyte)
    given_unit = plain_unit(unit)
    known = ANALYTES.get(name)
    if known is None:
        return name, within(name, value, *OTHER_CHANNEL_LIMITS), given_unit
    factor = 1.0 if given_unit == known.unit.lower() else known.factors.get(given_unit)
    if factor is None:
        accepted = ", ".join([known.unit, *known.factors])
        raise InvalidInput("unknown-unit", f"{name} came in {unit!r}; it is accepted in {accepted}")
    standard = within(name, round(value * factor, 9), known.low, known.high, known.unit)
    return SAME_ANALYTE.get(name, name), standard, known.unit


def standard_drug(drug: str) -> str:
    """A drug's plain name, which for an opioid leaves out the salt.

    Opioids are summed by name, so `Morphine sulfate` has to be `morphine`.
    """
    name = plain_name(drug)
    base = _SALT.sub("", name)
    base = _SAME_OPIOID.get(base, base)
    return base if base in MORPHINE_EQUIVALENTS else name


def standard_route(route: str | None) -> str | None:
    """A route's plain name, or None if it is blank.

    Only intravenous opioids are summed, so `IV push` and `I.V.` have to be `iv`.
    """
    name = plain_name(route or "")
    if _INTRAVENOUS.fullmatch(name):
        return "iv"
    return name or None


def standard_dose(drug: str, amount: float, unit: str) -> tuple[str, float, str]:
    """A dose's drug, amount and unit, in mg, mL, U or mmol.

    An opioid must come as a mass, and equal no more than 1,000 mg of morphine.
    """
    name = standard_drug(drug)
    standard_unit, factor = _DOSE_UNITS.get(plain_unit(unit), (None, 0.0))
    if standard_unit is None:
        raise InvalidInput(
            "unknown-unit", f"{name} came in {unit!r}; send the amount in {', '.join(_DOSE_UNITS)}"
        )
    if name in MORPHINE_EQUIVALENTS:
        if standard_unit != "mg":
            raise InvalidInput("unknown-unit", f"{name} came in {unit!r}; an opioid needs a unit of mass")
        within(name, amount * factor, 0, 1_000 / MORPHINE_EQUIVALENTS[name], "mg")
    standard_amount = within(name, round(amount * factor, 9), 0, 1e8, standard_unit)
    return name, standard_amount, standard_unit
