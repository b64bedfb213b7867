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
"""Vital Recorder's code for a track of numbers, as against a waveform or text."""


def read_vital(paths: Iterable[Path], intake: Intake) -> Iterator[Recording]:
    """An operation for each file. A file that cannot be read is rejected, and the rest are still read.

    `paths` are .vital files, folders of them and, to join them by their names, VitalDB's case table.
    """
    files, tables = _files_and_tables(paths)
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


def _files_and_tables(paths: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """The .vital files and the case tables that the paths name or hold."""
    files: list[Path] = []
    tables: list[Path] = []
    for path in paths:
        if path.is_dir():
            files += [file for file in sorted(path.rglob("*")) if file.suffix.lower() == ".vital"]
            tables += path.glob(CASE_TABLE)
        elif path.suffix.lower() == ".vital":
            files.append(path)
        else:
            tables.append(path)
    return files, tables


def _recording(file: Path, cases: dict[int, ClinicalRow], intake: Intake) -> Recording:
    """One file's monitor tracks and infusions, with the facts of its case if there is a case table."""
    case_id = int(file.stem) if file.stem.isdecimal() else -1
    if cases and case_id not in cases:
        raise InvalidInput("bad-file", "the file's name is not a caseid of the case table")
    recorded = _load(file, intake)
    place = (str(file), 0)
    if cases:
        # VitalDB dates every file in 2100, and the table counts from the start of the recording.
        draft = draft_case(case_id, cases[case_id], intake)
        shift = recording_start(case_id) - recorded.dtstart * SECOND
    else:
        draft = Draft(intake, check_id("the file's name", file.stem), patient_id=None)
        shift = 0
    tracks = _fullest_tracks(recorded)

    readings = []
    for channel, names in TRACKS.items():
        track = next((tracks[name] for name in names if name in tracks), None)
        if track:
            times, values = _series(track, shift, intake.now)
            try:
                readings.append((channel, times, in_standard_unit(channel, values, track.unit or None)))
            except InvalidInput as error:
                draft.reject(place, error.message)
    if not readings:
        raise InvalidInput("bad-file", "the file has no monitor track that periop knows")

    for name, (drug, mg_per_ml) in INFUSIONS.items():
        if name in tracks:
            times, totals = _series(tracks[name], shift, intake.now)
            for at, volume in _infused(times, totals):
                draft.add(his.DrugDose(drug, round(volume * mg_per_ml, 6), "mg"), at, place)
    return draft.recording(readings)


def _fullest_tracks(recorded: Any) -> dict[str, Any]:
    """The numeric tracks by upper-case name. Where devices share a name, the one with most readings wins."""
    tracks = [track for track in recorded.trks.values() if track.type == _NUMERIC and track.recs]
    tracks.sort(key=lambda track: len(track.recs))
    return {track.name.upper(): track for track in tracks}


def _series(track: Any, shift: float, now: int) -> tuple[Floats, Floats]:
    """A track's times, in milliseconds and moved by `shift`, and its values."""
    seconds, values = np.array([(record["dt"], record["val"]) for record in track.recs]).T
    times = (seconds * SECOND + shift).round()
    if not np.isfinite(times).all():
        raise InvalidInput("bad-file", f"the track {track.name} is damaged")
    try:
        for at in (times.min(), times.max()):
            check_time("the recording", int(at), now)
    except InvalidInput:
        advice = f"a file from VitalDB needs its {CASE_TABLE} too"
        raise InvalidInput("bad-file", f"the recording is in the future, or before 1970: {advice}") from None
    return times, values


def _infused(times: Floats, totals: Floats) -> Iterator[tuple[int, float]]:
    """For each period in which a pump ran, the time of its last reading and the mL infused.

    `totals` is the pump's running count, which falls only when the pump is reset.
    """
    order = times.argsort(kind="stable")
    times = times[order][1:]
    rises = np.nan_to_num(np.diff(totals[order])).clip(0)
    cuts = np.flatnonzero(np.diff(times // DOSE_EVERY, prepend=-1))[1:]
    for period, volumes in zip(np.split(times, cuts), np.split(rises, cuts), strict=True):
        if volumes.any():
            yield int(period[-1]), float(volumes.sum())


def _load(file: Path, intake: Intake) -> Any:
    """The file as a `vitaldb.VitalFile`."""
    try:
        from vitaldb import VitalFile
    except ImportError:
        raise InvalidInput("not-installed", "reading .vital files needs: pip install vitaldb") from None
    _check_gzip(file, intake)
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


def _check_gzip(file: Path, intake: Intake) -> None:
    """Read the file through, to refuse one that is damaged and report one that is cut short.

    The `vitaldb` package passes over a file that is cut short, and only prints its other errors.
    """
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
