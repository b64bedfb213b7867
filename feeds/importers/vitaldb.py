"""VitalDB's case table, `clinical_data.csv`: one row for each operation, and no monitor tracks."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from math import isnan, nan
from pathlib import Path
from typing import NamedTuple

from ...schemas import his
from ...schemas.record import DAY, HOUR, MINUTE, SECOND, InvalidInput, instant
from ..recording import Recording
from ..tabular import Dialect, read_table
from ..tabular.cells import number_readings
from .intake import Draft, FileRow, Intake

EPOCH = instant(datetime(2016, 8, 1, tzinfo=UTC))
"""The table has no dates. A case's recording starts as many hours after this as its id says."""
CASE_TABLE = "clinical_data.csv"

LABS = {
    "hb": ("haemoglobin", "g/dL"), "plt": ("platelets", "10*9/L"), "pt": ("prothrombin", "%"),
    "aptt": ("aptt", "s"), "na": ("sodium", "mmol/L"), "k": ("potassium", "mmol/L"),
    "gluc": ("glucose", "mg/dL"), "alb": ("albumin", "g/dL"), "ast": ("ast", "U/L"), "alt": ("alt", "U/L"),
    "bun": ("bun", "mg/dL"), "cr": ("creatinine", "mg/dL"), "ph": ("ph", "1"),
    "hco3": ("bicarbonate", "mmol/L"), "be": ("base_excess", "mmol/L"), "pao2": ("po2", "mmHg"),
    "paco2": ("pco2", "mmHg"), "sao2": ("sao2", "%"),
}  # fmt: skip
DRUGS = {
    "ppf": ("propofol", "mg"), "mdz": ("midazolam", "mg"), "ftn": ("fentanyl", "ug"),
    "rocu": ("rocuronium", "mg"), "vecu": ("vecuronium", "mg"), "eph": ("ephedrine", "mg"),
    "phe": ("phenylephrine", "ug"), "epi": ("adrenaline", "ug"), "ca": ("calcium_chloride", "mg"),
}  # fmt: skip
FLUIDS = {
    "ebl": his.FluidKind.BLOOD_LOSS, "uo": his.FluidKind.URINE,
    "crystalloid": his.FluidKind.CRYSTALLOID, "colloid": his.FluidKind.COLLOID,
}  # fmt: skip
TRANSFUSIONS = {"rbc": "red_cell_units", "ffp": "plasma_units"}
"""Given in units, whose volume the table does not say."""

_ANAESTHESIA = {"general": "general", "spinal": "regional", "sedationalgesia": "sedation"}
_NUMBERS = (
    "caseid", "caseend", "anestart", "aneend", "opstart", "opend", "dis", "icu_days", "death_inhosp",
    "height", "weight", "asa", "emop", "preop_htn", "preop_dm",
    *(f"preop_{name}" for name in LABS), *(f"intraop_{name}" for name in (*DRUGS, *FLUIDS, *TRANSFUSIONS)),
)  # fmt: skip
_TEXTS = (
    "subjectid", "age", "sex", "department", "optype", "opname", "approach", "position", "ane_type",
    "preop_ecg", "preop_pft",
)  # fmt: skip


class ClinicalRow(NamedTuple):
    numbers: dict[str, float]
    texts: dict[str, str | None]
    place: FileRow


def read_vitaldb(paths: Iterable[Path], intake: Intake) -> Iterator[Recording]:
    """`paths` are the case table, or the folder that holds it."""
    for case_id, case in sorted(read_cases(paths, intake).items()):
        yield draft_case(case_id, case, intake).recording()


def read_cases(paths: Iterable[Path], intake: Intake) -> dict[int, ClinicalRow]:
    cases: dict[int, ClinicalRow] = {}
    for path in paths:
        file = path / CASE_TABLE if path.is_dir() else path
        if not file.is_file():
            raise InvalidInput("bad-file", f"{path} does not hold VitalDB's {CASE_TABLE}")
        table = read_table(file, _NUMBERS + _TEXTS, Dialect(decimal="."))
        columns = [table.numbers(name) for name in _NUMBERS]
        intake.reject(*table.skipped, *(fault for column in columns for fault in column.faults))
        numbers = zip(*(column.values.tolist() for column in columns), strict=True)
        texts = zip(*map(table.texts, _TEXTS), strict=True)
        for index, (values, words) in enumerate(zip(numbers, texts, strict=True)):
            place = table.file, int(table.rows[index])
            case = ClinicalRow(
                dict(zip(_NUMBERS, values, strict=True)), dict(zip(_TEXTS, words, strict=True)), place
            )
            if not (values[0] >= 0 and values[1] > 0):
                intake.reject(table.fault(index, "the row has no caseid or no caseend"))
            elif cases.setdefault(int(values[0]), case) is not case:
                intake.reject(table.fault(index, f"case {values[0]:g} is already in the table"))
    return cases


def recording_start(case_id: int) -> int:
    return EPOCH + case_id * HOUR


def draft_case(case_id: int, case: ClinicalRow, intake: Intake) -> Draft:
    subject = case.texts["subjectid"]
    draft = Draft(intake, f"vitaldb-{case_id}", subject and f"vitaldb-{subject}")
    start = recording_start(case_id)
    entered, left = _milestones(draft, case, start)
    _before(draft, case, entered - HOUR)
    _totals(draft, case, left)
    _follow_up(draft, case, start, left)
    return draft


def _milestones(draft: Draft, case: ClinicalRow, start: int) -> tuple[int, int]:
    columns = {
        his.Step.INDUCTION: "anestart", his.Step.INCISION: "opstart",
        his.Step.CLOSURE: "opend", his.Step.AWAKE: "aneend",
    }  # fmt: skip
    margin_s, end_s = 6 * HOUR // SECOND, case.numbers["caseend"]
    times = [start, start + round(end_s * SECOND)]
    for step, column in columns.items():
        if -margin_s <= (seconds := case.numbers[column]) <= end_s + margin_s:
            times.append(start + round(seconds * SECOND))
            draft.add(his.Milestone(step), times[-1], case.place)
        elif not isnan(seconds):
            draft.reject(case.place, f"{column} {seconds:.0f} is more than 6 hours outside the recording")
    draft.add(his.Milestone(his.Step.IN_ROOM), min(times), case.place)
    draft.add(his.Milestone(his.Step.OUT_OF_ROOM), max(times), case.place)
    return min(times), max(times)


def _before(draft: Draft, case: ClinicalRow, at: int) -> None:
    numbers, texts, place = case
    written = texts["age"]
    age = 90 if written == ">89" else number_readings(written or "").get(".", nan)
    if written and isnan(age):
        draft.reject(place, f"age {written!r} is not a number")
    sex = {"F": his.Sex.FEMALE, "M": his.Sex.MALE}.get((texts["sex"] or "").upper(), his.Sex.UNKNOWN)
    measures = {"age_years": age, "height_cm": numbers["height"], "weight_kg": numbers["weight"]}
    draft.add_patient(measures, sex, at, place)
    booking = his.Booking(
        texts["opname"],
        (texts["optype"],) if texts["optype"] else (),
        team=texts["department"],
        anaesthesia=_ANAESTHESIA.get((texts["ane_type"] or "").lower()),
        position=texts["position"],
        approach=texts["approach"],
    )
    draft.add(booking, at, place)
    flags = {"hypertension": numbers["preop_htn"], "diabetes": numbers["preop_dm"]}
    assessment = his.Assessment(
        None if isnan(numbers["asa"]) else int(numbers["asa"]),
        {0.0: his.Urgency.ELECTIVE, 1.0: his.Urgency.URGENT}.get(numbers["emop"], his.Urgency.UNKNOWN),
        {name: bool(flag) for name, flag in flags.items() if not isnan(flag)},
        grades={name: text for name in ("ecg", "pft") if (text := texts[f"preop_{name}"])},
    )
    draft.add(assessment, at, place)
    for column, (analyte, unit) in LABS.items():
        if not isnan(value := numbers[f"preop_{column}"]):
            draft.add(his.LabResult(analyte, value, unit), at, place)


def _totals(draft: Draft, case: ClinicalRow, at: int) -> None:
    """Nobody knew them before the end, so no earlier score may."""
    totals = {
        name.removeprefix("intraop_"): value for name, value in case.numbers.items() if not isnan(value)
    }
    for column, (drug, unit) in DRUGS.items():
        if column in totals:
            draft.add(his.DrugDose(drug, totals[column], unit), at, case.place)
    for column, kind in FLUIDS.items():
        if column in totals:
            draft.add(his.Fluid(kind, totals[column]), at, case.place)
    if units := {name: totals[column] for column, name in TRANSFUSIONS.items() if column in totals}:
        draft.add(his.Assessment(measures=units), at, case.place)


def _follow_up(draft: Draft, case: ClinicalRow, start: int, left: int) -> None:
    discharge_s, icu_days, died = (case.numbers[name] for name in ("dis", "icu_days", "death_inhosp"))
    # `dis` is the midnight that began the day of discharge, so it can precede the operation.
    discharged = left + MINUTE if isnan(discharge_s) else start + round(discharge_s * SECOND)
    if discharged < left - 2 * DAY:
        draft.reject(
            case.place, f"dis {discharge_s:.0f} is long before the operation: taken as just after it"
        )
    discharged = max(discharged, left + MINUTE)
    if not isnan(icu_days):
        ended = min(left + round(icu_days * DAY), discharged) if icu_days > 0 else discharged
        draft.add(his.IcuStay(24 * icu_days), ended, case.place)
    if not isnan(died):
        draft.add_discharge(discharged, case.place, died=bool(died))
