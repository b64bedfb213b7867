"""The PhysioNet/Computing in Cardiology Challenge 2012: the first 48 hours of intensive-care stays."""

import re
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from math import nan
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...schemas import his
from ...schemas.record import DAY, HOUR, MINUTE, InvalidInput, instant
from ..recording import Recording
from ..tabular import Fault, read_table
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


class _StayOutcome(NamedTuple):
    stay_days: float
    survival_days: float
    died: float
    place: FileRow


def read_physionet2012(paths: Iterable[Path], intake: Intake) -> Iterator[Recording]:
    """`paths` are the sets (as archives, folders or single records) and their `Outcomes` files."""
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
    def wanted(name: str, size: int) -> bool:
        if (is_record := bool(_RECORD_NAME.fullmatch(Path(name).name))) and size > _MAX_RECORD_BYTES:
            raise InvalidInput("too-large", f"{name} is over 1 MB, far more than any record")
        return is_record

    try:
        if wanted(file.name, file.stat().st_size):
            yield str(file), file.read_bytes()
        elif zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as zipped:
                members = (m for m in zipped.infolist() if wanted(m.filename, m.file_size))
                yield from ((member.filename, zipped.read(member)) for member in members)
        elif tarfile.is_tarfile(file):
            with tarfile.open(file) as tar:
                for member in tar:
                    if (
                        member.isfile()
                        and wanted(member.name, member.size)
                        and (f := tar.extractfile(member))
                    ):
                        yield member.name, f.read()
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InvalidInput("bad-file", f"{file} is damaged or cut short: {error}") from None


def _outcomes(file: Path, intake: Intake) -> dict[int, _StayOutcome]:
    names = "RecordID", "Length_of_stay", "Survival", "In-hospital_death"
    table = read_table(file, names)
    columns = [*map(table.numbers, names[:-1]), table.flags(names[-1])]
    intake.reject(*table.skipped, *(fault for column in columns for fault in column.faults))
    rows = zip(table.rows.tolist(), *(column.values.tolist() for column in columns), strict=True)
    return {int(key): _StayOutcome(a, b, c, (table.file, row)) for row, key, a, b, c in rows if key == key}


def _stay(
    record_id: int, file: str, content: bytes, outcome: _StayOutcome | None, intake: Intake
) -> Recording:
    start, name = EPOCH + record_id % 100_000 * HOUR, f"physionet-{record_id}"
    draft = Draft(intake, name, name)
    described: dict[str, tuple[float, int]] = {}
    series: dict[str, list[tuple[int, float, int]]] = defaultdict(list)
    for row, line in enumerate(content.decode("utf-8-sig", "replace").splitlines()[1:], 2):
        try:
            clock, parameter, text = line.split(",")
            hours, minutes = clock.split(":")
            at, value = start + int(hours) * HOUR + int(minutes) * MINUTE, float(text)
        except ValueError:
            if line.strip():
                intake.reject(Fault(file, row, "the row is not HH:MM,Parameter,Value"))
            continue
        if not start <= at < start + OBSERVED:
            intake.reject(Fault(file, row, f"{clock} is outside the first 48 hours"))
        elif parameter in _DESCRIPTORS and at == start and parameter not in described:
            described[parameter] = nan if value == -1 else value, row
        elif value == -1:
            continue
        elif channel := CHANNELS.get(parameter):
            series[channel].append((at, value, row))
        elif lab := LABS.get(parameter):
            draft.add(his.LabResult(lab[0], value, lab[1]), at, (file, row))
        elif parameter == "Urine":
            draft.add(his.Fluid(his.FluidKind.URINE, value), at, (file, row))
        else:
            intake.reject(Fault(file, row, f"{parameter!r} is not one of the Challenge's series"))

    _, age, gender, height, icu, weight = (described.get(key, (nan, 0))[0] for key in _DESCRIPTORS)
    sex = {0.0: his.Sex.FEMALE, 1.0: his.Sex.MALE}.get(gender, his.Sex.UNKNOWN)
    place = file, described.get("Height", (nan, 0))[1]
    draft.add_patient({"age_years": age, "height_cm": height, "weight_kg": weight}, sex, start, place)
    if icu in ICU_TYPES:
        draft.add(his.Assessment(grades={"icu_type": ICU_TYPES[int(icu)]}), start, place)
    draft.add(his.Milestone(his.Step.IN_ROOM), start, place)
    draft.add(his.Milestone(his.Step.OUT_OF_ROOM), start + OBSERVED, place)
    if outcome:
        _follow_up(draft, start, outcome)

    readings = []
    for channel, points in series.items():
        times, values, rows = np.array(points).T
        intake.note_artefacts(channel, values, file, rows)
        readings.append((channel, times, values))
    return draft.recording(readings)


def _follow_up(draft: Draft, start: int, outcome: _StayOutcome) -> None:
    """Labels only: whatever the days say, they come after the last score."""
    stay_days, survival_days, died, place = outcome
    if died != died:
        return
    days = survival_days if died else stay_days
    left = start + max(OBSERVED + MINUTE, round(days * DAY) if days > 0 else 0)
    draft.add_discharge(left, place, died=bool(died))
    if died:
        return
    if survival_days == -1:  # the publishers found no record of a death
        draft.add(his.FollowUp(), start + 31 * DAY, place)
    elif start + survival_days * DAY > left:
        draft.add(his.Death(in_hospital=False), start + round(survival_days * DAY), place)
    else:
        draft.reject(place, f"Survival {survival_days:g} is not after the patient left hospital alive")
