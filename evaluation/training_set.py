"""From the archive, through the engine, to a cohort: a model is trained on exactly what it will be shown."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from ..models.cohort import Case, Cohort, Progress, no_progress
from ..models.inputs import Floats, Inputs, InputSpec
from ..models.methods import METHODS, MethodName
from ..models.model import Identity, Prediction
from ..schemas.outcomes import OUTCOMES, Outcome, OutcomeName
from ..schemas.outputs import Provenance
from ..schemas.record import DAY, InvalidInput
from ..storage.archive import Archive, OperationRow
from ..storage.pins import KEY, pinned_in
from ..streams.engine import Engine, EngineSettings
from .input_spec import Census
from .labels import archive_labels
from .provenance import Origin, origin_of, source_of
from .replay.pool import CHUNK, map_chunks
from .replay.source import ReplaySource
from .training_config import TrainingConfig

MOMENTS = 8
"""The most moments that are kept for each operation."""


class TrainingSet(NamedTuple):
    """A cohort to train on, with what a bundle must record about where it came from."""

    cohort: Cohort
    origin: Origin
    left_out: dict[str, int]
    """How many operations are not in the cohort, by reason."""
    patients: Mapping[str, Collection[str]]
    """For each of the cohort's patients, the names under which a bundle may remember them."""
    notes: dict[str, Any] = {}
    """For the manifest's parameters."""
    columns: dict[str, str] = {}
    """For a table, the column that each fact came from."""
    key_pin: str | None = None
    """Stands for the key under which the patients' ids were hashed."""


@dataclass
class _Recorder:
    """Stands where the model will stand, and keeps what it is shown."""

    identity: Identity
    spec: InputSpec
    seen: list[Inputs] = field(default_factory=list)

    def predict(self, batch: Sequence[Inputs]) -> list[Prediction]:
        self.seen += batch
        return [Prediction(0.0)] * len(batch)


class _ShownInputs(NamedTuple):
    """What one operation showed the model."""

    moments: tuple[Inputs, ...]
    statics: Floats
    source: str


@dataclass
class _InputsJob:
    """A job for `map_chunks` that replays journals, and keeps what a model would have been shown."""

    source: ReplaySource
    recorder: _Recorder
    settings: EngineSettings | None

    def __call__(self, operation_ids: Sequence[str]) -> dict[str, _ShownInputs]:
        """What each operation showed the model, by id. Those that were never scored are left out."""
        engine = Engine([], [self.recorder], self.settings)
        shown = {}
        for journal in self.source.archive.journals(operation_ids):
            engine.fold(journal)
            seen = self.recorder.seen
            self.recorder.seen = []
            if seen:
                shown[seen[-1].operation_id] = _ShownInputs(
                    _sampled(seen), _statics(seen), source_of(journal)
                )
        return shown


def training_set(
    archive: Archive,
    outcome: OutcomeName,
    method: MethodName,
    config: TrainingConfig,
    *,
    spec: InputSpec | None = None,
    rows: Sequence[OperationRow] | None = None,
    settings: EngineSettings | None = None,
    progress: Progress = no_progress,
) -> TrainingSet:
    """Label the archive's operations, or only `rows`, and replay them into a cohort.

    With `spec`, the inputs are an existing bundle's; otherwise they are those that `config` chooses.
    """
    METHODS[method].check_settings(config.settings(method))  # before the replay, not minutes after
    operations = archive.operations() if rows is None else rows
    labels = archive_labels(archive, operations, outcome, config.label)
    labelled = {row.operation_id: row for row in operations if labels[row.operation_id].label is not None}
    if not labelled:
        raise InvalidInput(
            "too-few-events",
            f"none of {len(operations):,} operations has a label for {outcome}: follow-up is incomplete",
        )
    _check_follow_up(OUTCOMES[outcome], operations, labelled, config.min_followed_up)
    if spec is None:
        census = Census(OUTCOMES[outcome])
        for done, journal in enumerate(archive.journals(list(labelled)), 1):
            census.add(journal)
            progress("Finding the variables", done, len(labelled))
        spec = census.spec(config.choice(method), METHODS[method])

    identity = Identity(
        digest="training", outcome=outcome, method=method, provenance=Provenance.UNKNOWN, threshold=0.5
    )
    url = archive.engine.url.render_as_string(hide_password=False)
    job = _InputsJob(ReplaySource(url), _Recorder(identity, spec), settings)
    cases: list[Case] = []
    sources: Counter[str] = Counter()
    for chunks, shown in enumerate(map_chunks(job, list(labelled)), 1):
        for operation_id, (moments, statics, source) in shown.items():
            case = Case(
                operation_id=operation_id,
                patient=labels[operation_id].patient,
                date=labelled[operation_id].began_at,
                label=bool(labels[operation_id].label),
                moments=moments,
                statics=statics,
            )
            cases.append(case)
            sources[source] += 1
        progress("Replaying operations", min(chunks * CHUNK, len(labelled)), len(labelled))

    left_out = {"no label": len(operations) - len(labelled), "never scored": len(labelled) - len(cases)}
    patients: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        patients[case.patient] |= labels[case.operation_id].aliases
    return TrainingSet(
        cohort=Cohort(outcome, spec, cases),
        origin=origin_of(sources),
        left_out=left_out,
        patients=patients,
        key_pin=pinned_in(archive.engine).get(KEY),
    )


def _check_follow_up(
    outcome: Outcome, operations: Sequence[OperationRow], labelled: Mapping[str, OperationRow], least: float
) -> None:
    """Refuse a cohort that has lost too many to follow-up.

    Deaths get reported and survival does not, so what is left would be mostly deaths.
    """
    if not outcome.follow_up_ms:
        return
    newest = max(row.began_at for row in labelled.values())
    due = sum(row.began_at <= newest for row in operations)
    if len(labelled) < least * due:
        raise InvalidInput(
            "too-few-events",
            f"only {len(labelled):,} of {due:,} operations were followed up for "
            f"{outcome.follow_up_ms // DAY} days, which would overstate the risk: send FollowUp events, "
            "train in-hospital-death, or lower min_followed_up",
        )


def _sampled(seen: Sequence[Inputs]) -> tuple[Inputs, ...]:
    """The first and last moments and an even spread between, shifted so that a cohort covers every stage."""
    earlier = list({inputs.at: inputs for inputs in seen if inputs.at != seen[-1].at}.values())
    if len(earlier) >= MOMENTS:
        shift = crc32(seen[-1].operation_id.encode()) / 2**32
        places = (np.arange(MOMENTS - 2) + shift) * (len(earlier) - 1) / (MOMENTS - 2)
        earlier = [earlier[0], *(earlier[1 + int(place)] for place in places)]
    return (*earlier, seen[-1])


def _statics(seen: Sequence[Inputs]) -> Floats:
    """[bins, factors]: the factors as they were known in each of the operation's bins."""
    last = seen[-1]
    statics = np.full((len(last.bins), len(last.static)), np.nan)
    for inputs in seen:
        statics[max(len(inputs.bins) - 1, 0) :] = inputs.static
    return statics
