"""The operations that bundles are judged on, and an account of those left out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from ...models.bundle import Bundle
from ...models.inputs import Floats
from ...models.roster import Roster
from ...schemas.outcomes import LabelRule
from ...schemas.record import DAY, InvalidInput
from ...storage.archive import OperationRow
from ...storage.pins import KEY, key_pin, pinned_in
from ...streams.engine import AlertPolicy, EngineSettings
from ..labels import archive_labels
from ..provenance import Origin, origin_of, source_named
from ..replay.pool import OnOperationsDone, map_chunks
from ..replay.source import ReplaySource
from ..replay.trial import side_by_side
from ..table_layout import TableLayout
from ..table_set import score_table
from .traces import ScoreHistory, Trace, Tracing, grouping

MAX_ILLUSTRATED = 1_000
_DATED_SOURCES = ("site", "simulator")  # the public sets have no dates, so their importers make some up


class Contender(NamedTuple):
    """A bundle to be judged, under the name that the report gives it."""

    name: str
    bundle: Bundle


class Subject(NamedTuple):
    """One selected operation, whether or not it can be judged."""

    operation_id: str
    patient: str
    date: int | None
    label: bool | None
    trained_on: tuple[bool, ...]
    """For each contender, whether it was trained on this patient."""


class Coverage(msgspec.Struct):
    """What became of the selected operations.

    Each count is of operations, unless it says patients. The four after `selected` add up to it.
    """

    selected: int
    trained_on: int
    unscored: int
    """Some bundle never gave them a probability."""
    unlabelled: int
    evaluated: int
    events: int
    patients: int
    trained_on_patients: int
    trained_on_by_bundle: dict[str, int]
    unscored_by_bundle: dict[str, int]


@dataclass
class Sample:
    """The selected operations, and what each contender made of them.

    They narrow from `subjects` through `unseen` and `scored` to `judged`. Every contender is judged on the
    same operations, so that their differences are paired.
    """

    contenders: Sequence[Contender]
    subjects: Sequence[Subject]
    traces: Sequence[dict[str, Trace]]
    """For each contender, by operation id."""
    policy: AlertPolicy
    origin: Origin
    key_pin: str | None
    """Stands for the key under which these patients' ids are hashed."""
    operations_per_theatre_day: float | None = None

    @cached_property
    def unseen(self) -> list[Subject]:
        """The subjects whose patient no contender was trained on."""
        return [subject for subject in self.subjects if not any(subject.trained_on)]

    @cached_property
    def scored(self) -> list[Subject]:
        """The unseen subjects that every contender gave a probability."""
        return [
            subject
            for subject in self.unseen
            if all(subject.operation_id in traces for traces in self.traces)
        ]

    @cached_property
    def judged(self) -> list[Subject]:
        """The scored subjects whose outcome is known. `labels`, `patients` and `risks` follow their order."""
        return [subject for subject in self.scored if subject.label is not None]

    @cached_property
    def labels(self) -> Floats:
        return np.array([subject.label for subject in self.judged], np.float64)

    @cached_property
    def patients(self) -> list[str]:
        return [subject.patient for subject in self.judged]

    @cached_property
    def risks(self) -> Floats:
        """[contenders, judged]: each operation's last score."""
        ids = [subject.operation_id for subject in self.judged]
        return np.array(
            [[traces[operation_id].probability for operation_id in ids] for traces in self.traces]
        )

    @cached_property
    def thresholds(self) -> list[float]:
        """Each contender's alert threshold under the policy."""
        manifests = (contender.bundle.manifest for contender in self.contenders)
        return [self.policy.levels(manifest.outcome, manifest.threshold).threshold for manifest in manifests]

    @property
    def names(self) -> list[str]:
        return [contender.name for contender in self.contenders]

    def histories(self, index: int, subjects: Sequence[Subject]) -> list[ScoreHistory]:
        """One contender's scores over time, for subjects that it scored. A table's rows have none."""
        traces = (self.traces[index][subject.operation_id] for subject in subjects)
        return [trace.timeline for trace in traces if trace.timeline]

    def coverage(self) -> Coverage:
        """Count the operations that were judged, and those left out for each reason."""
        seen = [subject for subject in self.subjects if any(subject.trained_on)]
        trained_on_by_bundle = {}
        unscored_by_bundle = {}
        for index, (name, traces) in enumerate(zip(self.names, self.traces, strict=True)):
            trained_on_by_bundle[name] = sum(subject.trained_on[index] for subject in seen)
            unscored_by_bundle[name] = sum(subject.operation_id not in traces for subject in self.unseen)
        return Coverage(
            selected=len(self.subjects),
            trained_on=len(seen),
            unscored=len(self.unseen) - len(self.scored),
            unlabelled=len(self.scored) - len(self.judged),
            evaluated=len(self.judged),
            events=int(self.labels.sum()),
            patients=len(set(self.patients)),
            trained_on_patients=len({subject.patient for subject in seen}),
            trained_on_by_bundle=trained_on_by_bundle,
            unscored_by_bundle=unscored_by_bundle,
        )


def contenders(paths: Sequence[str]) -> list[Contender]:
    """Read the bundles to be judged, which must be distinct and share one outcome.

    They are named after their folders, with the digest where two folders share a name.
    """
    bundles = [Bundle.read(path) for path in paths]
    if len({bundle.digest for bundle in bundles}) < len(bundles):
        raise InvalidInput("bad-bundle", "the same bundle is named twice")
    if len({(bundle.manifest.outcome, label_rule(bundle)) for bundle in bundles}) > 1:
        outcomes = ", ".join(
            f"{path} ({bundle.manifest.outcome})" for path, bundle in zip(paths, bundles, strict=True)
        )
        raise InvalidInput(
            "bad-bundle", f"one report needs one outcome, defined one way: evaluate {outcomes} apart"
        )
    names = [Path(path.removeprefix("shipped:")).resolve().name for path in paths]
    shared = Counter(names)
    return [
        Contender(name if shared[name] == 1 else f"{name} {bundle.digest[:6]}", bundle)
        for name, bundle in zip(names, bundles, strict=True)
    ]


def label_rule(bundle: Bundle) -> LabelRule:
    """The rule by which the bundle's training operations were labelled."""
    return msgspec.convert(bundle.manifest.label, LabelRule)


def operations_per_theatre_day(rows: Sequence[OperationRow]) -> float | None:
    """The mean number of operations in a theatre on a day that it is used; None without theatres or dates.

    Give it everyone selected: a theatre is no less busy for its patients having trained a bundle.
    """
    days = Counter((row.location, row.began_at // DAY) for row in rows if row.location and _date(row))
    return days.total() / len(days) if days else None


def _date(row: OperationRow) -> int | None:
    """When the operation began, or None if its source has no real dates."""
    return row.began_at if source_named(row.operation_id) in _DATED_SOURCES else None


def archive_sample(
    source: ReplaySource,
    rows: Sequence[OperationRow],
    field: Sequence[Contender],
    settings: EngineSettings,
    policy: AlertPolicy,
    processes: int | None,
    progress: OnOperationsDone,
) -> Sample:
    """Label archived operations, and replay under every contender those that none was trained on."""
    bundles = [contender.bundle for contender in field]
    setups = side_by_side((bundle.identity for bundle in bundles), settings, policy)
    rosters = [Roster.of(bundle.files) for bundle in bundles]
    labels = archive_labels(source.archive, rows, bundles[0].manifest.outcome, label_rule(bundles[0]))
    subjects = []
    for row in rows:
        patient, label, aliases = labels[row.operation_id]
        # A patient whose ids were merged after training is on the roster under any one of them.
        seen = tuple(any(alias in roster for alias in aliases) for roster in rosters)
        subjects.append(Subject(row.operation_id, patient, _date(row), label, seen))

    sample = Sample(
        contenders=field,
        subjects=subjects,
        traces=[{} for _ in field],
        policy=policy,
        origin=origin_of(Counter(source_named(row.operation_id) for row in rows)),
        key_pin=pinned_in(source.archive.engine).get(KEY),
        operations_per_theatre_day=operations_per_theatre_day(rows),
    )
    ids = [subject.operation_id for subject in sample.unseen]
    progress(len(rows) - len(ids))
    labelled = [subject.operation_id for subject in sample.unseen if subject.label is not None]
    shuffled = np.random.default_rng(0).permutation(len(labelled))
    illustrated = {labelled[index] for index in shuffled[:MAX_ILLUSTRATED]}
    job = Tracing(source, setups, {row.operation_id: row.began_at for row in rows}, illustrated)
    for found in map_chunks(job, ids, processes, progress):
        for traces, more in zip(sample.traces, found, strict=True):
            traces |= more
    return sample


def table_sample(
    path: Path, field: Sequence[Contender], policy: AlertPolicy, layout: TableLayout | None, key: bytes | None
) -> Sample:
    """Score a table's rows under every contender. `key` is the site's pseudonym key, if it has one."""
    tables = [score_table(contender.bundle, path, layout, key) for contender in field]
    subjects = []
    for by_contender in zip(*tables, strict=True):
        row = by_contender[0]
        seen = tuple(scored.trained_on for scored in by_contender)
        subjects.append(Subject(row.operation_id, row.patient, row.date, row.label, seen))
    traces = [
        {
            row.operation_id: Trace(row.probability, grouping(row.facts), row.inputs.static)
            for row in table
            if row.probability is not None
        }
        for table in tables
    ]
    provenance = origin_of(Counter(source_named(subject.patient) for subject in subjects)).provenance
    return Sample(
        contenders=field,
        subjects=subjects,
        traces=traces,
        policy=policy,
        origin=Origin(provenance, f"{len(subjects):,} rows of {path.name}"),
        key_pin=key_pin(key)[KEY] if key else None,
    )
