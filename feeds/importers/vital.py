"""Vital Recorder files, read by the makers' `vitaldb` package."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np

from ...models.inputs import Floats
from ...schemas import his
from ...schemas.checks import check_id, check_time
from ...schemas.record import MINUTE, SECOND, InvalidInput
from ..measures import in_standard_unit
from ..recording import Recording
from ..tabular import Fault
from .intake import Draft, Intake
from .vitaldb import CASE_TABLE, ClinicalRow, draft_case, read_cases, recording_start

TRACKS = {
    "nibp_sys": ("NIBP_SBP", "NIBP_SYS"),
    "nibp_dia": ("NIBP_DBP", "NIBP_DIA"),
    "nibp_mean": ("NIBP_MBP", "NIBP_MEAN"),
    "art_sys": ("ART_SBP", "ART1_SBP", "ART_SYS", "ABP_SYS"),
    "art_dia": ("ART_DBP", "ART1_DBP", "ART_DIA", "ABP_DIA"),
    "art_mean": ("ART_MBP", "ART1_MBP", "ART_MEAN", "ABP_MEAN"),
    "heart_rate": ("ECG_HR", "HR"),
    "pulse": ("PLETH_HR",),
    "spo2": ("PLETH_SPO2", "PLETH_SAT_O2"),
    "temperature": ("BT", "BT1", "TEMP"),
    "resp_rate": ("RR", "RR_CO2"),
    "etco2": ("ETCO2",),
    "fio2": ("FIO2",),
    "bis": ("BIS",),
}
"""Each channel takes the first of these that has readings, from whichever device has most."""
INFUSIONS = {
    "RFTN20_VOL": ("remifentanil", 0.02),
    "RFTN50_VOL": ("remifentanil", 0.05),
    "PPF20_VOL": ("propofol", 20),
}
"""Pump tracks that count the mL infused, with the mg in each."""
DOSE_EVERY = 5 * MINUTE

_NUMERIC = 2


def read_vital(paths: Iterable[Path], intake: Intake) -> Iterator[Recording]:
    """`paths` are .vital files, folders of them and, to join them by their names, VitalDB's case table."""
    files, tables = list[Path](), list[Path]()
    for path in paths:
        if path.is_dir():
            files += [file for file in sorted(path.rglob("*")) if file.suffix.lower() == ".vital"]
            tables += path.glob(CASE_TABLE)
        else:
            (files if path.suffix.lower() == ".vital" else tables).append(path)
    if not files:
        raise InvalidInput("bad-file", "no .vital file was given")
    cases = read_cases(tables, intake)
    for file in files:
        try:
            yield _recording(file, cases, intake)
        except InvalidInput as error:
            if error.reason == "not-installed":
                raise
            intake.reject(Fault(str(file), 0, error.message))


def _recording(file: Path, cases: dict[int, ClinicalRow], intake: Intake) -> Recording:
    case_id = int(file.stem) if file.stem.isdecimal() else -1
    if cases and case_id not in cases:
        raise InvalidInput("bad-file", "the file's name is not a caseid of the case table")
    recorded, place = _load(file, intake), (str(file), 0)
    if cases:
        # VitalDB dates every file in 2100, and the table counts from the start of the recording.
        draft = draft_case(case_id, cases[case_id], intake)
        shift = recording_start(case_id) - recorded.dtstart * SECOND
    else:
        draft, shift = Draft(intake, check_id("the file's name", file.stem), None), 0
    tracks = sorted(
        (t for t in recorded.trks.values() if t.type == _NUMERIC and t.recs), key=lambda t: len(t.recs)
    )
    fullest = {track.name.upper(): track for track in tracks}

    def series(track: Any) -> tuple[Floats, Floats]:
        seconds, values = np.array([(record["dt"], record["val"]) for record in track.recs]).T
        times = (seconds * SECOND + shift).round()
        if not np.isfinite(times).all():
            raise InvalidInput("bad-file", f"the track {track.name} is damaged")
        try:
            for at in (times.min(), times.max()):
                check_time("the recording", int(at), intake.now)
        except InvalidInput:
            advice = f"a file from VitalDB needs its {CASE_TABLE} too"
            raise InvalidInput(
                "bad-file", f"the recording is in the future, or before 1970: {advice}"
            ) from None
        return times, values

    readings = []
    for channel, names in TRACKS.items():
        if track := next((fullest[name] for name in names if name in fullest), None):
            times, values = series(track)
            try:
                readings.append((channel, times, in_standard_unit(channel, values, track.unit or None)))
            except InvalidInput as error:
                draft.reject(place, error.message)
    if not readings:
        raise InvalidInput("bad-file", "the file has no monitor track that periop knows")
    for name, (drug, mg_per_ml) in INFUSIONS.items():
        if name in fullest:
            for at, volume in _infused(*series(fullest[name])):
                draft.add(his.DrugDose(drug, round(volume * mg_per_ml, 6), "mg"), at, place)
    return draft.recording(readings)


def _infused(times: Floats, totals: Floats) -> Iterator[tuple[int, float]]:
    """What ran in each period, at its last reading. The count falls only when the pump is reset."""
    order = times.argsort(kind="stable")
    times, rises = times[order][1:], np.nan_to_num(np.diff(totals[order])).clip(0)
    starts = np.flatnonzero(np.diff(times // DOSE_EVERY, prepend=-1))
    for at, volumes in zip(np.split(times, starts[1:]), np.split(rises, starts[1:]), strict=True):
        if volumes.any():
            yield int(at[-1]), float(volumes.sum())


def _load(file: Path, intake: Intake) -> Any:
    try:
        from vitaldb import VitalFile
    except ImportError:
        raise InvalidInput("not-installed", "reading .vital files needs: pip install vitaldb") from None
    # The package passes over a file that is cut short, and only prints its other errors.
    try:
        with gzip.open(file) as content:
            if content.read(4) != b"VITA":
                raise gzip.BadGzipFile("it does not start with VITA")
            while content.read(2**20):
                pass
    except EOFError:
        intake.reject(Fault(str(file), 0, "the file is cut short: what comes before the cut is imported"))
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InvalidInput("bad-file", f"the file is not a sound Vital Recorder file ({error})") from None
    recorded = VitalFile()
    recorded.dtstart = 0
    with redirect_stdout(StringIO()):
        try:
            sound = recorded.load_vital(str(file.resolve()))
        except Exception:  # a damaged header raises whatever it happens to trip
            sound = False
    if not sound:
        raise InvalidInput("bad-file", "the file is damaged")
    return recorded
