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
from .traces import Trace, Tracing, grouping

MAX_ILLUSTRATED = 1_000
_DATED_SOURCES = ("site", "simulator")  # the public sets have no dates, so their importers make some up


class Contender(NamedTuple):
    name: str
    bundle: Bundle


class Subject(NamedTuple):
    operation_id: str
    patient: str
    date: int | None
    label: bool | None
    trained_on: tuple[bool, ...]
    """By each contender."""


class Coverage(msgspec.Struct):
    """Operations, unless it says patients. The four after `selected` add up to it."""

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
    """Every contender is judged on the same operations, so that their differences are paired."""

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
        return [subject for subject in self.subjects if not any(subject.trained_on)]

    @cached_property
    def scored(self) -> list[Subject]:
        return [s for s in self.unseen if all(s.operation_id in traces for traces in self.traces)]

    @cached_property
    def judged(self) -> list[Subject]:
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
        return np.array([[traces[s.operation_id].probability for s in self.judged] for traces in self.traces])

    @cached_property
    def thresholds(self) -> list[float]:
        manifests = (contender.bundle.manifest for contender in self.contenders)
        return [self.policy.levels(manifest.outcome, manifest.threshold).threshold for manifest in manifests]

    @property
    def names(self) -> list[str]:
        return [contender.name for contender in self.contenders]

    def coverage(self) -> Coverage:
        seen = [subject for subject in self.subjects if any(subject.trained_on)]
        return Coverage(
            len(self.subjects),
            len(seen),
            len(self.unseen) - len(self.scored),
            len(self.scored) - len(self.judged),
            len(self.judged),
            int(self.labels.sum()),
            len(set(self.patients)),
            len({subject.patient for subject in seen}),
            {name: sum(s.trained_on[index] for s in seen) for index, name in enumerate(self.names)},
            {
                name: sum(subject.operation_id not in traces for subject in self.unseen)
                for name, traces in zip(self.names, self.traces, strict=True)
            },
        )


def contenders(paths: Sequence[str]) -> list[Contender]:
    """Named after their folders, with the digest where two folders share a name."""
    bundles = [Bundle.read(path) for path in paths]
    if len({bundle.digest for bundle in bundles}) < len(bundles):
        raise InvalidInput("bad-bundle", "the same bundle is named twice")
    if len({(bundle.manifest.outcome, label_rule(bundle)) for bundle in bundles}) > 1:
        outcomes = ", ".join(f"{path} ({b.manifest.outcome})" for path, b in zip(paths, bundles, strict=True))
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
    return msgspec.convert(bundle.manifest.label, LabelRule)


def operations_per_theatre_day(rows: Sequence[OperationRow]) -> float | None:
    """Of everyone selected: a theatre is no less busy for its patients having trained a bundle."""
    days = Counter((row.location, row.began_at // DAY) for row in rows if row.location and _date(row))
    return days.total() / len(days) if days else None


def _date(row: OperationRow) -> int | None:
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

    origin = origin_of(Counter(source_named(row.operation_id) for row in rows))
    pin, per_day = pinned_in(source.archive.engine).get(KEY), operations_per_theatre_day(rows)
    sample = Sample(field, subjects, [{} for _ in field], policy, origin, pin, per_day)
    ids = [subject.operation_id for subject in sample.unseen]
    progress(len(rows) - len(ids))
    known = [subject.operation_id for subject in sample.unseen if subject.label is not None]
    illustrated = {known[i] for i in np.random.default_rng(0).permutation(len(known))[:MAX_ILLUSTRATED]}
    job = Tracing(source, setups, {row.operation_id: row.began_at for row in rows}, illustrated)
    for found in map_chunks(job, ids, processes, progress):
        for traces, more in zip(sample.traces, found, strict=True):
            traces |= more
    return sample


def table_sample(
    path: Path, field: Sequence[Contender], policy: AlertPolicy, layout: TableLayout | None, key: bytes | None
) -> Sample:
    tables = [score_table(contender.bundle, path, layout, key) for contender in field]
    subjects = [
        Subject(
            row.operation_id, row.patient, row.date, row.label, tuple(r.trained_on for r in (row, *twins))
        )
        for row, *twins in zip(*tables, strict=True)
    ]
    traces = [
        {
            row.operation_id: Trace(row.probability, grouping(row.facts), row.inputs.static)
            for row in table
            if row.probability is not None
        }
        for table in tables
    ]
    provenance = origin_of(Counter(source_named(subject.patient) for subject in subjects)).provenance
    origin = Origin(provenance, f"{len(subjects):,} rows of {path.name}")
    return Sample(field, subjects, traces, policy, origin, key_pin(key)[KEY] if key else None)
