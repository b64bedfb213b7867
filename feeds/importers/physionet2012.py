"""The PhysioNet/Computing in Cardiology Challenge 2012: the first 48 hours of intensive-care stays."""

import re
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from math import isnan, nan
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...schemas import his
from ...schemas.record import DAY, HOUR, MINUTE, InvalidInput, instant
from ..recording import Recording
from ..tabular import read_table
from .intake import Draft, FileRow, Intake

EPOCH = instant(datetime(2005, 1, 1, tzinfo=UTC))
"""The records have no dates. A stay starts as many hours after this as its id's last five digits say."""
OBSERVED = 48 * HOUR + MINUTE
"""Just after the last reading. Scores stop here."""

CHANNELS = {
    "HR": "heart_rate", "NISysABP": "nibp_sys", "NIDiasABP": "nibp_dia", "NIMAP": "nibp_mean",
    "SysABP": "art_sys", "DiasABP": "art_dia", "MAP": "art_mean", "Temp": "temperature",
    "RespRate": "resp_rate", "FiO2": "fio2", "GCS": "gcs", "MechVent": "mech_vent", "Weight": "weight_kg",
}  # fmt: skip
LABS = {
    "Albumin": ("albumin", "g/dL"), "ALP": ("alp", "U/L"), "ALT": ("alt", "U/L"), "AST": ("ast", "U/L"),
    "Bilirubin": ("bilirubin", "mg/dL"), "BUN": ("bun", "mg/dL"), "Cholesterol": ("cholesterol", "mg/dL"),
    "Creatinine": ("creatinine", "mg/dL"), "Glucose": ("glucose", "mg/dL"), "HCO3": ("bicarbonate", "mmol/L"),
    "HCT": ("haematocrit", "%"), "K": ("potassium", "mmol/L"), "Lactate": ("lactate", "mmol/L"),
    "Mg": ("magnesium", "mg/dL"),  # documented as mmol/L, but a median of 2.0 can only be mg/dL
    "Na": ("sodium", "mmol/L"), "PaCO2": ("pco2", "mmHg"), "PaO2": ("po2", "mmHg"), "pH": ("ph", "1"),
    "Platelets": ("platelets", "10*9/L"), "SaO2": ("sao2", "%"), "TroponinI": ("troponin_i", "ug/L"),
    "TroponinT": ("troponin_t", "ug/L"), "WBC": ("wbc", "10*9/L"),
}  # fmt: skip
ICU_TYPES = {1: "coronary_care", 2: "cardiac_surgery_recovery", 3: "medical", 4: "surgical"}

_DESCRIPTORS = ("RecordID", "Age", "Gender", "Height", "ICUType", "Weight")
_RECORD_NAME = re.compile(r"\d+\.txt", re.IGNORECASE)
_MAX_RECORD_BYTES = 2**20
_SEXES = {0.0: his.Sex.FEMALE, 1.0: his.Sex.MALE}
_UNKNOWN = -1
"""What the Challenge writes where it has no value."""

_StayDescriptors = dict[str, tuple[float, int]]
"""What was noted on admission: for each descriptor, its value and row."""
_StaySeries = dict[str, list[tuple[int, float, int]]]
"""For each channel, the time, value and row of each reading."""


class _StayOutcome(NamedTuple):
    """One row of an `Outcomes` file. Days count from admission, and `died` is 1 for a death in hospital."""

    stay_days: float
    survival_days: float
    died: float
    place: FileRow


def read_physionet2012(paths: Iterable[Path], intake: Intake) -> Iterator[Recording]:
    """An operation for each stay, in order of id.

    `paths` are the sets (as archives, folders or single records) and their `Outcomes` files.
    """
    records: dict[int, tuple[str, bytes]] = {}
    outcomes: dict[int, _StayOutcome] = {}
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.name.lower().startswith("outcomes"):
                outcomes |= _outcomes(file, intake)
            elif file.is_file():
                found = {int(Path(name).stem): (name, content) for name, content in _records(file)}
                if not found and file == path:
                    raise InvalidInput("bad-file", f"{path} is no record, set of records or Outcomes file")
                records |= found
    if not records:
        raise InvalidInput("bad-file", "no records were given: name a set, such as set-a.tar.gz")
    for record_id, (file_name, content) in sorted(records.items()):
        yield _stay(record_id, file_name, content, outcomes.get(record_id), intake)


def _records(file: Path) -> Iterator[tuple[str, bytes]]:
    """The name and content of each record in a zip or tar archive, or of the file itself if it is one."""
    try:
        if _is_record(file.name, file.stat().st_size):
            yield str(file), file.read_bytes()
        elif zipfile.is_zipfile(file):
            yield from _zip_records(file)
        elif tarfile.is_tarfile(file):
            yield from _tar_records(file)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InvalidInput("bad-file", f"{file} is damaged or cut short: {error}") from None


def _zip_records(file: Path) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(file) as zipped:
        for member in zipped.infolist():
            if _is_record(member.filename, member.file_size):
                yield member.filename, zipped.read(member)


def _tar_records(file: Path) -> Iterator[tuple[str, bytes]]:
    with tarfile.open(file) as tar:
        for member in tar:
            if member.isfile() and _is_record(member.name, member.size):
                content = tar.extractfile(member)
                if content:
                    yield member.name, content.read()


def _is_record(name: str, size: int) -> bool:
    """Whether a file is named as a record is. One that is, but is far too large, is refused unread."""
    if not _RECORD_NAME.fullmatch(Path(name).name):
        return False
    if size > _MAX_RECORD_BYTES:
        raise InvalidInput("too-large", f"{name} is over 1 MB, far more than any record")
    return True


def _outcomes(file: Path, intake: Intake) -> dict[int, _StayOutcome]:
    """The rows of an `Outcomes` file, by record id."""
    numbers = ("RecordID", "Length_of_stay", "Survival")
    flag = "In-hospital_death"
    table = read_table(file, (*numbers, flag))
    columns = [*map(table.numbers, numbers), table.flags(flag)]
    intake.reject(*table.skipped, *(fault for column in columns for fault in column.faults))
    rows = zip(table.rows.tolist(), *(column.values.tolist() for column in columns), strict=True)
    return {
        int(record_id): _StayOutcome(stay_days, survival_days, died, (table.file, row))
        for row, record_id, stay_days, survival_days, died in rows
        if not isnan(record_id)
    }


def _stay(
    record_id: int, file: str, content: bytes, outcome: _StayOutcome | None, intake: Intake
) -> Recording:
    """One record as an operation, whose patient is in the room for the 48 hours that were observed."""
    start = EPOCH + record_id % 100_000 * HOUR
    name = f"physionet-{record_id}"
    draft = Draft(intake, operation_id=name, patient_id=name)
    descriptors, series = _read_record(draft, file, content, start)
    _add_admission(draft, file, descriptors, start)
    if outcome:
        _add_outcome(draft, start, outcome)

    readings = []
    for channel, points in series.items():
        times, values, rows = np.array(points).T
        intake.note_artefacts(channel, values, file, rows)
        readings.append((channel, times, values))
    return draft.recording(readings)


def _read_record(draft: Draft, file: str, content: bytes, start: int) -> tuple[_StayDescriptors, _StaySeries]:
    """Add a record's lab results and urine output to the draft, and return its other rows."""
    descriptors: _StayDescriptors = {}
    series: _StaySeries = defaultdict(list)
    lines = content.decode("utf-8-sig", "replace").splitlines()
    for row, line in enumerate(lines[1:], 2):
        try:
            clock, parameter, text = line.split(",")
            hours, minutes = clock.split(":")
            at = start + int(hours) * HOUR + int(minutes) * MINUTE
            value = float(text)
        except ValueError:
            if line.strip():
                draft.reject((file, row), "the row is not HH:MM,Parameter,Value")
            continue
        if not start <= at < start + OBSERVED:
            draft.reject((file, row), f"{clock} is outside the first 48 hours")
        elif parameter in _DESCRIPTORS and at == start and parameter not in descriptors:
            descriptors[parameter] = (nan if value == _UNKNOWN else value, row)
        elif value == _UNKNOWN:
            continue
        elif parameter in CHANNELS:
            series[CHANNELS[parameter]].append((at, value, row))
        elif parameter in LABS:
            analyte, unit = LABS[parameter]
            draft.add(his.LabResult(analyte, value, unit), at, (file, row))
        elif parameter == "Urine":
            draft.add(his.Fluid(his.FluidKind.URINE, value), at, (file, row))
        else:
            draft.reject((file, row), f"{parameter!r} is not one of the Challenge's series")
    return descriptors, series


def _add_admission(draft: Draft, file: str, descriptors: _StayDescriptors, start: int) -> None:
    """Add the patient, the type of unit, and the milestones that begin and end the observation."""
    noted = dict.fromkeys(_DESCRIPTORS, nan) | {name: value for name, (value, _) in descriptors.items()}
    _, height_row = descriptors.get("Height", (nan, 0))
    place = (file, height_row)
    measures = {"age_years": noted["Age"], "height_cm": noted["Height"], "weight_kg": noted["Weight"]}
    draft.add_patient(measures, _SEXES.get(noted["Gender"], his.Sex.UNKNOWN), start, place)
    if noted["ICUType"] in ICU_TYPES:
        draft.add(his.Assessment(grades={"icu_type": ICU_TYPES[int(noted["ICUType"])]}), start, place)
    draft.add(his.Milestone(his.Step.IN_ROOM), start, place)
    draft.add(his.Milestone(his.Step.OUT_OF_ROOM), start + OBSERVED, place)


def _add_outcome(draft: Draft, start: int, outcome: _StayOutcome) -> None:
    """Add the discharge, and the death or follow-up.

    They are labels only: whatever the days say, they come after the last score.
    """
    stay_days, survival_days, died, place = outcome
    if isnan(died):
        return
    days = survival_days if died else stay_days
    stay_ms = round(days * DAY) if days > 0 else 0
    left = start + max(OBSERVED + MINUTE, stay_ms)
    draft.add_discharge(left, place, died=bool(died))
    if died:
        return
    if survival_days == _UNKNOWN:  # the publishers found no record of a death
        draft.add(his.FollowUp(), start + 31 * DAY, place)
    elif start + survival_days * DAY > left:
        draft.add(his.Death(in_hospital=False), start + round(survival_days * DAY), place)
    else:
        draft.reject(place, f"Survival {survival_days:g} is not after the patient left hospital alive")
