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


def no_progress(task: str, done: int, total: int) -> None:
    """Progress that nobody watches."""


def cores() -> int:
    """How many cores to work on: `OMP_NUM_THREADS`, or else those that this process may use."""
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
    """The indices to train on and those to test on. No patient is on both sides."""

    train: Indices
    test: Indices


@dataclass(frozen=True)
class Cohort:
    """Operations labelled for one outcome, all with the inputs that `spec` asks for."""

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
        """The cohort of the cases at these indices, in the order given."""
        return replace(self, cases=[self.cases[index] for index in indices])

    def plus(self, other: "Cohort | None") -> "Cohort":
        """This cohort's cases followed by the other's, if there is another."""
        return replace(self, cases=[*self.cases, *(other.cases if other else ())])

    def without(self, patients: Container[str]) -> "Cohort":
        """The cohort with every operation of these patients left out."""
        return replace(self, cases=[case for case in self.cases if case.patient not in patients])

    def folds(self, count: int, seed: int) -> list[Split]:
        """The splits of a cross-validation by patient."""
        return patient_folds(self.patients, self.labels, count, seed)

    def by_date(self, train_share: float) -> Split:
        """Split earlier operations from later ones, for a validation in time.

        The later operations of a patient who was trained on are on neither side.
        """
        dates = [case.date for case in self.cases if case.date is not None]
        if len(dates) < len(self) or len(set(dates)) < 2:
            raise InvalidInput("no-dates", "a split in time needs the date of every operation")
        later = np.array(dates) >= np.quantile(dates, train_share)
        train = np.flatnonzero(~later)
        trained_on = {self.patients[index] for index in train}
        test = np.flatnonzero(later & [patient not in trained_on for patient in self.patients])
        for side in (train, test):
            labels = self.labels[side]
            if min(labels.sum(), (1 - labels).sum()) < MIN_EVENTS_PER_SIDE:
                cause = f"fewer than {MIN_EVENTS_PER_SIDE} operations with the outcome, or without it"
                raise InvalidInput("too-few-events", f"one side of the split in time has {cause}")
        return Split(train, test)


def patient_folds(patients: Sequence[str] | Indices, labels: Floats, count: int, seed: int) -> list[Split]:
    """The splits of a cross-validation in which each patient is in one fold.

    Patients with the outcome are dealt out evenly.
    """
    names, patient_of_row = np.unique(patients, return_inverse=True)
    had_outcome = np.bincount(patient_of_row, labels) > 0
    order = np.lexsort([np.random.default_rng(seed).random(len(names)), had_outcome])
    fold_of_row = (order.argsort() % count)[patient_of_row]
    return [
        Split(np.flatnonzero(fold_of_row != fold), np.flatnonzero(fold_of_row == fold))
        for fold in range(count)
    ]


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
