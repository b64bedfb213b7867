"""What every importer shares: checking each value by itself, so that a bad one never sinks its operation."""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from math import isnan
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
"""How many rejections are held in memory for the report. The rest are only counted and listed."""
_MOST_AT_ONCE = 4_096
"""How many values one channel can have at one instant."""
_SUBJECTS = {his.LabResult: "analyte", his.DrugDose: "drug", his.Fluid: "kind", his.Milestone: "step"}
"""The field that tells two facts of one kind apart. Its value goes into the event's id."""
_ADVICE = {"height_cm": (1, 2.5, ": is it in metres?"), "weight_kg": (650, 650_000, ": is it in grams?")}
"""The range in which a refused measurement looks like a slip of units, and what to ask."""


@dataclass
class Intake:
    """One import's account of what it rejected, and of what else the user should be told."""

    now: int
    on_rejected: Callable[[Fault], object] | None = None
    rejected: int = 0
    first_rejections: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was left unread or taken as it came, which may or may not be meant."""

    @classmethod
    @contextmanager
    def open(cls, now: int, listing: Path | None = None) -> Iterator["Intake"]:
        """An intake that lists its rejections in the CSV file `listing`, if one is named.

        Each is written as it comes, since there may be millions.
        """
        if listing is None:
            yield cls(now)
            return
        # Never over another file: a slip of the hand would put the list where a table was.
        header = ",".join(Fault._fields).encode()
        if listing.exists() and not listing.read_bytes().startswith(header):
            raise InvalidInput(
                "bad-setting", f"{listing} exists and is no list of rejections: name a new file"
            )
        with listing.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(Fault._fields)

            def write(fault: Fault) -> None:
                writer.writerow([as_text(fault.file), fault.row, as_text(fault.cause)])

            yield cls(now, on_rejected=write)

    def reject(self, *faults: Fault) -> None:
        """Count the faults, keep the earliest ones for the report, and pass each to `on_rejected`."""
        self.rejected += len(faults)
        self.first_rejections += faults[: KEPT_REJECTIONS - len(self.first_rejections)]
        if self.on_rejected:
            for fault in faults:
                self.on_rejected(fault)

    def note_artefacts(self, channel: str, values: Floats, file: str, rows: NDArray[np.int64]) -> None:
        """List a channel's implausible values among the rejections.

        They stay in the journal, as a monitor's would, so that the engine drops them as it does live.
        """
        low, high = CHANNEL_LIMITS.get(channel, OTHER_CHANNEL_LIMITS)
        for index in np.flatnonzero((values < low) | (values > high)).tolist():
            cause = f"{channel} {values[index]:g} is outside {low:g} to {high:g}"
            self.reject(Fault(file, int(rows[index]), cause))


class Draft:
    """One operation's facts as they are read, until `recording` joins them to its samples."""

    def __init__(self, intake: Intake, operation_id: str, patient_id: str | None) -> None:
        self.intake = intake
        self.operation_id = operation_id
        self.patient_id = patient_id
        self.events: list[his.HisEvent] = []
        self._alike: Counter[tuple[object, ...]] = Counter()
        """How many facts so far have had each kind, subject and time."""

    def add(self, body: his.Body, at: int, place: FileRow, recorded_at: int | None = None) -> None:
        """Add a fact that happened at `at`. One that fails its checks is rejected, and `place` is blamed."""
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
        """Add what is known of the patient, without any measurement that is implausible.

        `measures` are fields of `PatientFacts`, NaN if unknown.
        """
        fields: dict[str, Any] = {}
        for name, value in measures.items():
            try:
                fields[name] = None if isnan(value) else within(name, value, *PATIENT_LIMITS[name])
            except InvalidInput as error:
                low, high, advice = _ADVICE.get(name, (0, 0, ""))
                self.reject(place, error.message + (advice if low <= value <= high else ""))
        facts = his.PatientFacts(sex=sex, **fields)
        if facts != his.PatientFacts():
            self.add(facts, at, place)

    def add_discharge(self, at: int, place: FileRow, *, died: bool) -> None:
        """Add the end of the hospital stay and, if that is how it ended, the death."""
        self.add(his.Discharge(alive=not died), at, place)
        if died:
            self.add(his.Death(in_hospital=True), at, place)

    def reject(self, place: FileRow, cause: str) -> None:
        """Tell the intake that something in this row was not used."""
        self.intake.reject(Fault(*place, cause))

    def recording(self, readings: Iterable[tuple[str, ArrayLike, ArrayLike]] = ()) -> Recording:
        """The finished operation. `readings` are channels, each with its own times and values."""
        events = sorted(self.events, key=lambda event: (event.occurred_at, event.event_id))
        return Recording.of(self.operation_id, events, *_samples(readings))


@lru_cache(maxsize=2**16)
def _check_once(body: his.Body) -> None:
    """Check a fact apart from its ids and times. One that has passed is remembered, and not checked again."""
    checked(his.HisEvent.of(body, "any", 0, operation_id="any"), 0, b"")


def _subject(body: his.Body) -> object:
    """What the fact is about, such as its drug or analyte. It is empty for the kinds that have no subject."""
    return getattr(body, _SUBJECTS.get(type(body), ""), "")


def _samples(
    readings: Iterable[tuple[str, ArrayLike, ArrayLike]],
) -> tuple[NDArray[np.int64], dict[str, Floats]]:
    """The times of the samples, and each channel's value in each, NaN where it has none.

    Channels read at one instant share a sample. A channel's second value then starts another.
    """
    parts: dict[str, list[tuple[NDArray[np.int64], Floats]]] = {}
    for name, times, read in readings:
        values = np.asarray(read, np.float64)
        known = ~np.isnan(values)
        if known.any():
            parts.setdefault(name, []).append((np.asarray(times, np.int64)[known], values[known]))
    keyed = {name: _keyed_by_sample(parts[name]) for name in sorted(parts)}
    all_keys = np.unique(np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in keyed.values())]))
    channels = {name: np.full(len(all_keys), np.nan) for name in keyed}
    for name, (keys, values) in keyed.items():
        channels[name][all_keys.searchsorted(keys)] = as_float32(values)
    return all_keys // _MOST_AT_ONCE, channels


def _keyed_by_sample(parts: list[tuple[NDArray[np.int64], Floats]]) -> tuple[NDArray[np.int64], Floats]:
    """One channel's sample keys and values, in order of time.

    A key holds both the time and how many of the channel's values came before at that same instant.
    """
    times = np.concatenate([times for times, _ in parts])
    values = np.concatenate([values for _, values in parts])
    order = times.argsort(kind="stable")
    times = times[order]
    repeat = np.minimum(np.arange(len(times)) - times.searchsorted(times), _MOST_AT_ONCE - 1)
    return times * _MOST_AT_ONCE + repeat, values[order]
