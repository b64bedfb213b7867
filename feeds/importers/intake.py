"""What every importer shares: checking each value by itself, so that a bad one never sinks its operation."""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...models.inputs import Floats
from ...schemas import his
from ...schemas.checks import check_time, checked
from ...schemas.outputs import event_id
from ...schemas.record import InvalidInput
from ...schemas.units import CHANNEL_LIMITS, OTHER_CHANNEL_LIMITS, PATIENT_LIMITS, within
from ..measures import as_float32
from ..recording import Recording
from ..tabular import Fault
from ..tabular.spreadsheet import as_text

FileRow = tuple[str, int]
"""A file and a row."""

KEPT_REJECTIONS = 1_000
_MOST_AT_ONCE = 4_096
_SUBJECTS = {his.LabResult: "analyte", his.DrugDose: "drug", his.Fluid: "kind", his.Milestone: "step"}
_ADVICE = {"height_cm": (1, 2.5, ": is it in metres?"), "weight_kg": (650, 650_000, ": is it in grams?")}


@dataclass
class Intake:
    now: int
    on_rejected: Callable[[Fault], object] | None = None
    rejected: int = 0
    first_rejections: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was left unread or taken as it came, which may or may not be meant."""

    @classmethod
    @contextmanager
    def open(cls, now: int, listing: Path | None = None) -> Iterator["Intake"]:
        """Every rejection is written to `listing` as it comes, since there may be millions."""
        if listing is None:
            yield cls(now)
            return
        # Never over another file: a slip of the hand would put the list where a table was.
        if listing.exists() and not listing.read_bytes().startswith(",".join(Fault._fields).encode()):
            raise InvalidInput(
                "bad-setting", f"{listing} exists and is no list of rejections: name a new file"
            )
        with listing.open("w", encoding="utf-8", newline="") as file:
            rows = csv.writer(file)
            rows.writerow(Fault._fields)
            yield cls(
                now, lambda fault: rows.writerow([as_text(fault.file), fault.row, as_text(fault.cause)])
            )

    def reject(self, *faults: Fault) -> None:
        self.rejected += len(faults)
        self.first_rejections += faults[: KEPT_REJECTIONS - len(self.first_rejections)]
        if self.on_rejected:
            for fault in faults:
                self.on_rejected(fault)

    def note_artefacts(self, channel: str, values: Floats, file: str, rows: NDArray[np.int64]) -> None:
        """They stay in the journal, as a monitor's would, so that the engine drops them as it does live."""
        low, high = CHANNEL_LIMITS.get(channel, OTHER_CHANNEL_LIMITS)
        for index in np.flatnonzero((values < low) | (values > high)).tolist():
            cause = f"{channel} {values[index]:g} is outside {low:g} to {high:g}"
            self.reject(Fault(file, int(rows[index]), cause))


class Draft:
    """One operation's facts as they are read."""

    def __init__(self, intake: Intake, operation_id: str, patient_id: str | None) -> None:
        self.intake, self.operation_id, self.patient_id = intake, operation_id, patient_id
        self.events: list[his.HisEvent] = []
        self._alike: Counter[tuple[object, ...]] = Counter()

    def add(self, body: his.Body, at: int, place: FileRow, recorded_at: int | None = None) -> None:
        # The id does not depend on the row's place, so a file that is sorted otherwise gives the same facts.
        what = type(body).__name__, _subject(body), at
        identity = event_id(self.operation_id, *what, self._alike[what])
        envelope = {"operation_id": self.operation_id, "patient_id": self.patient_id}
        event = his.HisEvent.of(body, identity, at, recorded_at=recorded_at, **envelope)
        try:
            # The operation's ids are checked with its first fact, and most results are ones seen before.
            if self.events and isinstance(body, his.LabResult | his.DrugDose | his.Fluid):
                _check_once(body)
                check_time("the time", at, self.intake.now)
                check_time("the time", event.known_at, self.intake.now)
            else:
                checked(event, self.intake.now, b"")
        except InvalidInput as error:
            self.reject(place, error.message)
        else:
            self._alike[what] += 1
            self.events.append(event)

    def add_patient(self, measures: Mapping[str, float], sex: his.Sex, at: int, place: FileRow) -> None:
        """`measures` are fields of `PatientFacts`, NaN if unknown."""
        fields: dict[str, Any] = {}
        for name, value in measures.items():
            try:
                fields[name] = within(name, value, *PATIENT_LIMITS[name]) if value == value else None
            except InvalidInput as error:
                low, high, advice = _ADVICE.get(name, (0, 0, ""))
                self.reject(place, error.message + (advice if low <= value <= high else ""))
        if (facts := his.PatientFacts(sex=sex, **fields)) != his.PatientFacts():
            self.add(facts, at, place)

    def add_discharge(self, at: int, place: FileRow, *, died: bool) -> None:
        self.add(his.Discharge(alive=not died), at, place)
        if died:
            self.add(his.Death(in_hospital=True), at, place)

    def reject(self, place: FileRow, cause: str) -> None:
        self.intake.reject(Fault(*place, cause))

    def recording(self, readings: Iterable[tuple[str, ArrayLike, ArrayLike]] = ()) -> Recording:
        """`readings` are channels, each with its own times and values."""
        events = sorted(self.events, key=lambda event: (event.occurred_at, event.event_id))
        return Recording.of(self.operation_id, events, *_samples(readings))


@lru_cache(maxsize=2**16)
def _check_once(body: his.Body) -> None:
    checked(his.HisEvent.of(body, "any", 0, operation_id="any"), 0, b"")


def _subject(body: his.Body) -> object:
    return getattr(body, _SUBJECTS.get(type(body), ""), "")


def _samples(
    readings: Iterable[tuple[str, ArrayLike, ArrayLike]],
) -> tuple[NDArray[np.int64], dict[str, Floats]]:
    """Channels read at one instant share a sample. A channel's second value then starts another."""
    parts: dict[str, list[tuple[NDArray[np.int64], Floats]]] = {}
    for name, at, read in readings:
        values = np.asarray(read, np.float64)
        if (known := ~np.isnan(values)).any():
            parts.setdefault(name, []).append((np.asarray(at, np.int64)[known], values[known]))
    keyed = {}
    for name in sorted(parts):
        times, values = (np.concatenate(arrays) for arrays in zip(*parts[name], strict=True))
        order = times.argsort(kind="stable")
        times = times[order]
        repeat = np.minimum(np.arange(len(times)) - times.searchsorted(times), _MOST_AT_ONCE - 1)
        keyed[name] = times * _MOST_AT_ONCE + repeat, values[order]
    keys = np.unique(np.concatenate([np.empty(0, np.int64), *(key for key, _ in keyed.values())]))
    channels = {name: np.full(len(keys), np.nan) for name in keyed}
    for name, (key, values) in keyed.items():
        channels[name][keys.searchsorted(key)] = as_float32(values)
    return keys // _MOST_AT_ONCE, channels
