"""A cohort as rows, after NL-SRC's preparation."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..cohort import Cohort, Indices, Split, patient_folds
from ..inputs import Factor, Floats, InputSpec
from .features import FeatureColumn, Features
from .settings import Scheme


@dataclass(frozen=True)
class TrainingRows:
    """One row for each sampled moment. An operation's weights add up to 1, however long it was."""

    spec: InputSpec
    values: Floats
    labels: Floats
    weights: Floats
    stages: Floats
    cases: Indices
    patients: Indices
    last: NDArray[np.bool_]
    """Whether the row is its operation's last moment."""

    @classmethod
    def of(cls, cohort: Cohort, last_weight: float = 1) -> "TrainingRows":
        """A cohort's rows, with `last_weight` of each operation's weight on its last moment.

        All its moments share the rest. If nothing is left to share, only the last gets a row.
        """
        sampled = [case.moments if last_weight < 1 else case.moments[-1:] for case in cohort.cases]
        moments = [inputs for of_case in sampled for inputs in of_case]
        counts = np.array([len(of_case) for of_case in sampled])
        cases = np.arange(len(cohort)).repeat(counts)
        last = np.diff(cases, append=len(cohort)) > 0
        return cls(
            spec=cohort.spec,
            values=Features(cohort.spec).matrix(moments),
            labels=cohort.labels[cases],
            weights=(1 - last_weight) / counts[cases] + last_weight * last,
            stages=np.array([len(inputs.bins) for inputs in moments], np.float64),
            cases=cases,
            patients=np.unique(cohort.patients, return_inverse=True)[1][cases],
            last=last,
        )

    @property
    def columns(self) -> list[FeatureColumn]:
        return Features(self.spec).columns

    def take(self, rows: Indices | NDArray[np.bool_]) -> "TrainingRows":
        """The rows at these indices, or under this mask."""
        return TrainingRows(
            spec=self.spec,
            values=self.values[rows],
            labels=self.labels[rows],
            weights=self.weights[rows],
            stages=self.stages[rows],
            cases=self.cases[rows],
            patients=self.patients[rows],
            last=self.last[rows],
        )

    def of_cases(self, cases: Indices) -> "TrainingRows":
        """Every row of the cohort's cases at these indices."""
        return self.take(np.isin(self.cases, cases))

    def ends(self) -> "TrainingRows":
        """Each operation's last moment alone."""
        return replace(self.take(self.last), weights=np.ones(self.last.sum()))

    def folds(self, count: int, seed: int) -> list[Split]:
        """The splits of a cross-validation by patient, as indices of rows."""
        return patient_folds(self.patients, self.labels, count, seed)

    def thinned(self, per_event: int, seed: int) -> "TrainingRows":
        """Every event, and a sample of the other rows that is weighted to stand for them all."""
        events = self.labels > 0
        share = min(per_event * events.sum() / max((~events).sum(), 1), 1)
        kept = events | (np.random.default_rng(seed).random(len(events)) < share)
        return replace(self, weights=np.where(events, self.weights, self.weights / share)).take(kept)

    def under(self, spec: InputSpec) -> "TrainingRows":
        """The same rows with only some of the inputs."""
        if spec == self.spec:
            return self
        names = [column.name for column in self.columns]
        kept = [self.spec.factors.index(factor) for factor in spec.factors]
        for column in Features(spec).columns[len(spec.factors) :]:
            # A channel has no `last` column while its latest value is also a factor.
            kept.append(names.index(column.name if column.name in names else column.source))
        return replace(self, spec=spec, values=self.values[:, kept])

    def prepared(self, scheme: Scheme) -> "TrainingRows":
        """The rows without constant factors, and in the form that `scheme` asks for.

        Of a factor that has a number and a grade, it keeps the one, the other or both.
        """
        factors = self.values[:, : len(self.spec.factors)]
        missing = np.isnan(factors)
        sometimes_missing = missing.any(0) & ~missing.all(0)
        varies = (np.fmin.reduce(factors) < np.fmax.reduce(factors)) | sometimes_missing
        useful = [factor for factor, kept in zip(self.spec.factors, varies, strict=True) if kept]
        preferred = {_quantity(factor) for factor in useful if _form(factor) == scheme}
        chosen = [
            factor for factor in useful if _form(factor) == scheme or _quantity(factor) not in preferred
        ]
        return self.under(_narrowed(self.spec, tuple(chosen), self.spec.channels))

    def only(self, sources: Collection[str]) -> "TrainingRows":
        """The same rows with only the columns that come from these facts and channels."""
        factors = tuple(factor for factor in self.spec.factors if factor.fact in sources)
        channels = tuple(channel for channel in self.spec.channels if channel in sources)
        return self.under(_narrowed(self.spec, factors, channels))


def _quantity(factor: Factor) -> str:
    """What a factor measures. `lab:albumin` and `grade:albumin` are the number and the grade of one thing."""
    kind, _, name = factor.fact.partition(":")
    return name if kind in ("lab", "measure", "grade") else factor.fact


def _form(factor: Factor) -> Scheme:
    return "grade" if factor.cuts or factor.levels or factor.equals is not None else "number"


def _narrowed(spec: InputSpec, factors: tuple[Factor, ...], channels: tuple[str, ...]) -> InputSpec:
    """The spec with only these inputs, and its minimums lowered to what they can meet."""
    fewer = msgspec.structs.replace(spec, factors=factors, channels=channels)
    min_bins = spec.min_bins if fewer.monitor_columns else 0
    return msgspec.structs.replace(fewer, min_facts=min(spec.min_facts, len(fewer.facts)), min_bins=min_bins)
