"""VitalDB's case table, `clinical_data.csv`: one row for each operation, and no monitor tracks."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from math import isnan, nan
from pathlib import Path
from typing import NamedTuple

from ...schemas import his
from ...schemas.record import DAY, HOUR, MINUTE, SECOND, InvalidInput, instant
from ..recording import Recording
from ..tabular import Dialect, Fault, read_table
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
_SEXES = {"F": his.Sex.FEMALE, "M": his.Sex.MALE}
_URGENCIES = {0.0: his.Urgency.ELECTIVE, 1.0: his.Urgency.URGENT}
_STEP_COLUMNS = {
    his.Step.INDUCTION: "anestart",
    his.Step.INCISION: "opstart",
    his.Step.CLOSURE: "opend",
    his.Step.AWAKE: "aneend",
}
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
    """One row of the case table, by column name. A gap is NaN among the numbers and None among the texts."""

    numbers: dict[str, float]
    texts: dict[str, str | None]
    place: FileRow


def read_vitaldb(paths: Iterable[Path], intake: Intake) -> Iterator[Recording]:
    """An operation for each case, in order of id. `paths` are the case table, or the folder that holds it."""
    for case_id, case in sorted(read_cases(paths, intake).items()):
        yield draft_case(case_id, case, intake).recording()


def read_cases(paths: Iterable[Path], intake: Intake) -> dict[int, ClinicalRow]:
    """The rows of the case tables, by `caseid`. One with no id, no end or a repeated id is rejected."""
    cases: dict[int, ClinicalRow] = {}
    for path in paths:
        file = path / CASE_TABLE if path.is_dir() else path
        if not file.is_file():
            raise InvalidInput("bad-file", f"{path} does not hold VitalDB's {CASE_TABLE}")
        for case in _clinical_rows(file, intake):
            case_id = case.numbers["caseid"]
            if not (case_id >= 0 and case.numbers["caseend"] > 0):
                intake.reject(Fault(*case.place, "the row has no caseid or no caseend"))
            elif int(case_id) in cases:
                intake.reject(Fault(*case.place, f"case {case_id:g} is already in the table"))
            else:
                cases[int(case_id)] = case
    return cases


def _clinical_rows(file: Path, intake: Intake) -> Iterator[ClinicalRow]:
    """Every row of one case table. A number that cannot be read is rejected, and counts as a gap."""
    table = read_table(file, _NUMBERS + _TEXTS, Dialect(decimal="."))
    columns = [table.numbers(name) for name in _NUMBERS]
    intake.reject(*table.skipped, *(fault for column in columns for fault in column.faults))
    number_rows = zip(*(column.values.tolist() for column in columns), strict=True)
    text_rows = zip(*map(table.texts, _TEXTS), strict=True)
    for row, numbers, texts in zip(table.rows.tolist(), number_rows, text_rows, strict=True):
        yield ClinicalRow(
            numbers=dict(zip(_NUMBERS, numbers, strict=True)),
            texts=dict(zip(_TEXTS, texts, strict=True)),
            place=(table.file, row),
        )


def recording_start(case_id: int) -> int:
    """The time given to the start of a case's recording. The table's times are seconds from there."""
    return EPOCH + case_id * HOUR


def draft_case(case_id: int, case: ClinicalRow, intake: Intake) -> Draft:
    """All the facts in a case's row. The pre-operative ones count from an hour before entering the room."""
    subject = case.texts["subjectid"]
    draft = Draft(intake, f"vitaldb-{case_id}", subject and f"vitaldb-{subject}")
    start = recording_start(case_id)
    entered, left = _add_milestones(draft, case, start)
    before = entered - HOUR
    _add_patient(draft, case, before)
    draft.add(_booking(case), before, case.place)
    draft.add(_assessment(case), before, case.place)
    _add_labs(draft, case, before)
    _add_totals(draft, case, left)
    _add_outcomes(draft, case, start, left)
    return draft


def _add_milestones(draft: Draft, case: ClinicalRow, start: int) -> tuple[int, int]:
    """Add the milestones, and return when the patient entered and left the room.

    The table has neither time, so the stay is taken to span the recording and every step.
    """
    margin_s = 6 * HOUR // SECOND
    end_s = case.numbers["caseend"]
    times = [start, start + round(end_s * SECOND)]
    for step, column in _STEP_COLUMNS.items():
        seconds = case.numbers[column]
        if -margin_s <= seconds <= end_s + margin_s:
            at = start + round(seconds * SECOND)
            times.append(at)
            draft.add(his.Milestone(step), at, case.place)
        elif not isnan(seconds):
            draft.reject(case.place, f"{column} {seconds:.0f} is more than 6 hours outside the recording")
    entered = min(times)
    left = max(times)
    draft.add(his.Milestone(his.Step.IN_ROOM), entered, case.place)
    draft.add(his.Milestone(his.Step.OUT_OF_ROOM), left, case.place)
    return entered, left


def _add_patient(draft: Draft, case: ClinicalRow, at: int) -> None:
    """Add age, sex, height and weight. The oldest patients are written as `>89`, and count as 90."""
    numbers, texts, place = case
    written_age = texts["age"]
    age = 90 if written_age == ">89" else number_readings(written_age or "").get(".", nan)
    if written_age and isnan(age):
        draft.reject(place, f"age {written_age!r} is not a number")
    sex = _SEXES.get((texts["sex"] or "").upper(), his.Sex.UNKNOWN)
    measures = {"age_years": age, "height_cm": numbers["height"], "weight_kg": numbers["weight"]}
    draft.add_patient(measures, sex, at, place)


def _booking(case: ClinicalRow) -> his.Booking:
    texts = case.texts
    return his.Booking(
        procedure=texts["opname"],
        classes=(texts["optype"],) if texts["optype"] else (),
        team=texts["department"],
        anaesthesia=_ANAESTHESIA.get((texts["ane_type"] or "").lower()),
        position=texts["position"],
        approach=texts["approach"],
    )


def _assessment(case: ClinicalRow) -> his.Assessment:
    numbers, texts, _ = case
    flags = {"hypertension": numbers["preop_htn"], "diabetes": numbers["preop_dm"]}
    grades = {"ecg": texts["preop_ecg"], "pft": texts["preop_pft"]}
    return his.Assessment(
        asa=None if isnan(numbers["asa"]) else int(numbers["asa"]),
        urgency=_URGENCIES.get(numbers["emop"], his.Urgency.UNKNOWN),
        comorbidities={name: bool(flag) for name, flag in flags.items() if not isnan(flag)},
        grades={name: text for name, text in grades.items() if text},
    )


def _add_labs(draft: Draft, case: ClinicalRow, at: int) -> None:
    for column, (analyte, unit) in LABS.items():
        value = case.numbers[f"preop_{column}"]
        if not isnan(value):
            draft.add(his.LabResult(analyte, value, unit), at, case.place)


def _add_totals(draft: Draft, case: ClinicalRow, at: int) -> None:
    """Add the totals of drugs, fluids and blood. Nobody knew them before the end, so no earlier score may."""
    totals = {
        name.removeprefix("intraop_"): value for name, value in case.numbers.items() if not isnan(value)
    }
    for column, (drug, unit) in DRUGS.items():
        if column in totals:
            draft.add(his.DrugDose(drug, totals[column], unit), at, case.place)
    for column, kind in FLUIDS.items():
        if column in totals:
            draft.add(his.Fluid(kind, totals[column]), at, case.place)
    units = {name: totals[column] for column, name in TRANSFUSIONS.items() if column in totals}
    if units:
        draft.add(his.Assessment(measures=units), at, case.place)


def _add_outcomes(draft: Draft, case: ClinicalRow, start: int, left: int) -> None:
    """Add the stay in intensive care and the discharge or death. `left` is when the patient left the room."""
    discharge_s = case.numbers["dis"]
    icu_days = case.numbers["icu_days"]
    died = case.numbers["death_inhosp"]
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
