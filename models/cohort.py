"""What a method is trained on, how it is split, and what the method hands back."""

import os
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..schemas.outcomes import OutcomeName
from ..schemas.record import InvalidInput
from .inputs import Floats, Inputs, InputSpec

Indices = NDArray[np.intp]

MIN_EVENTS_PER_SIDE = 5

Progress = Callable[[str, int, int], None]
"""Told a task's name, the steps done and the steps in all."""


def quietly(task: str, done: int, total: int) -> None:
    """Progress that nobody watches."""


def cores() -> int:
    """How many to work on side by side: `OMP_NUM_THREADS`, or else those that this process may use."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(os.environ.get("OMP_NUM_THREADS") or usable)


@dataclass(frozen=True, slots=True)
class Case:
    """One labelled operation, as the engine showed it to the model."""

    operation_id: str
    patient: str
    """The patient's keyed hash, or the operation's id where no patient was named."""
    date: int | None
    label: bool
    moments: tuple[Inputs, ...]
    """Some of the moments at which it was scored, evenly spread and in order, always with the last."""
    statics: Floats
    """[bins, factors]: the factors as they were known in each of `last.bins`. A prefix uses its own row."""

    @property
    def last(self) -> Inputs:
        return self.moments[-1]


class Split(NamedTuple):
    train: Indices
    test: Indices


@dataclass(frozen=True)
class Cohort:
    outcome: OutcomeName
    spec: InputSpec
    cases: Sequence[Case]

    def __len__(self) -> int:
        return len(self.cases)

    @cached_property
    def labels(self) -> Floats:
        return np.array([case.label for case in self.cases], np.float64)

    @cached_property
    def patients(self) -> list[str]:
        return [case.patient for case in self.cases]

    def take(self, indices: Iterable[int]) -> "Cohort":
        return replace(self, cases=[self.cases[index] for index in indices])

    def plus(self, other: "Cohort | None") -> "Cohort":
        return replace(self, cases=[*self.cases, *(other.cases if other else ())])

    def without(self, patients: Container[str]) -> "Cohort":
        return replace(self, cases=[case for case in self.cases if case.patient not in patients])

    def folds(self, count: int, seed: int) -> list[Split]:
        return patient_folds(self.patients, self.labels, count, seed)

    def by_date(self, train_share: float) -> Split:
        """Earlier operations against later ones. A patient's later operations are on neither side."""
        dates = [case.date for case in self.cases if case.date is not None]
        if len(dates) < len(self) or len(set(dates)) < 2:
            raise InvalidInput("no-dates", "a split in time needs the date of every operation")
        later = np.array(dates) >= np.quantile(dates, train_share)
        train = np.flatnonzero(~later)
        trained = {self.patients[index] for index in train}
        test = np.flatnonzero(later & [patient not in trained for patient in self.patients])
        for side in (train, test):
            if min(self.labels[side].sum(), (1 - self.labels[side]).sum()) < MIN_EVENTS_PER_SIDE:
                cause = f"fewer than {MIN_EVENTS_PER_SIDE} operations with the outcome, or without it"
                raise InvalidInput("too-few-events", f"one side of the split in time has {cause}")
        return Split(train, test)


def patient_folds(patients: Sequence[str] | Indices, labels: Floats, count: int, seed: int) -> list[Split]:
    """Each patient is in one fold, and those with the outcome are dealt out evenly."""
    names, patient = np.unique(patients, return_inverse=True)
    had = np.bincount(patient, labels) > 0
    order = np.lexsort([np.random.default_rng(seed).random(len(names)), had])
    fold = (order.argsort() % count)[patient]
    return [Split(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(count)]


class HeldOut(NamedTuple):
    """Last scores from models whose weights, tuning, calibration and threshold never saw the patient."""

    scheme: str
    """In words, such as `10-fold cross-validation by patient`."""
    cases: Indices
    probabilities: Floats
    thresholds: Floats | float


class Fitted(NamedTuple):
    """What `fit(cohort, settings, *, seed, progress)` and `refit(bundle, cohort, ...)` of a method return."""

    files: dict[str, bytes]
    parameters: dict[str, Any]
    calibration: dict[str, Any]
    threshold: float
    held_out: HeldOut
    spec: InputSpec | None = None
    """The inputs that it kept, if not the cohort's."""
