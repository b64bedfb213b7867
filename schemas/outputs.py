"""What periop publishes. Delivery is at least once: a repeated event has the same id and content."""

from enum import auto
from hashlib import blake2b
from typing import Annotated

from .record import Instant, Record, Symbols, doc
from .timeline import Phase

SEQUENCE_STRIDE = 100_000
"""A sequence number is the journal offset times this, plus the event's place among that entry's events."""

EventId = Annotated[str, doc("The same on redelivery and on replay.")]
JournalOffset = Annotated[int, doc("The journal entry that caused it.")]


def event_id(*parts: object) -> str:
    """An id that is a hash of its parts, so that a redelivery or a replay gives the same one."""
    return blake2b("\0".join(map(str, parts)).encode(), digest_size=16).hexdigest()


class Provenance(Symbols):
    """What a bundle was trained on: simulated operations, a public data set or a hospital's own data."""

    UNKNOWN = auto()
    SIMULATED = auto()
    PUBLIC = auto()
    SITE = auto()


class Trigger(Symbols):
    """What made the engine score."""

    UNKNOWN = auto()
    BIN_CLOSED = auto()
    HIS_EVENT = auto()
    CORRECTION = auto()
    LATE_DATA = auto()
    SILENCE = auto()
    SETUP_CHANGED = auto()
    CLOSED = auto()


class NoScore(Symbols):
    """Why a risk event has no probability."""

    UNKNOWN = auto()
    TOO_FEW_FACTS = auto()
    TOO_FEW_VITALS = auto()
    STALE_VITALS = auto()
    MONITOR_SILENT = auto()
    CANCELLED = auto()


class Interval(Record, frozen=True):
    """A stretch of the operation and its share of the model's attention."""

    start: Instant
    end: Instant
    weight: float


class Contribution(Record, frozen=True):
    """One factor's part in a score."""

    factor: str
    value: Annotated[str | None, doc("As the model saw it, or null if it was missing.")]
    log_odds: Annotated[float, doc("What it adds before calibration. Above zero raises the risk.")]


class Neighbour(Record, frozen=True):
    """A similar past operation."""

    similarity: float
    operation_id: Annotated[str | None, doc("Null for one of the bundle's training cohort.")] = None
    had_outcome: Annotated[bool | None, doc("Null if the graph does not know.")] = None


class RiskEvent(Record, frozen=True):
    """One score, or the reason that there is none. Research output; it recommends no dose."""

    event_id: EventId
    operation_id: str
    sequence: Annotated[int, doc("For one operation and outcome, the highest is the newest.")]
    event_time: Annotated[Instant, doc("The point in the operation that the score describes.")]
    outcome: Annotated[str, doc("pain, death-30d, in-hospital-death or icu-stay.")]
    bundle: Annotated[str, doc("The digest of the bundle that scored.")]
    method: Annotated[str, doc("doseformer or gbdt.")]
    provenance: Annotated[Provenance, doc("What the bundle was trained on.")]
    trigger: Trigger
    phase: Phase
    probability: Annotated[float | None, doc("Calibrated, 0 to 1. Null is never low risk.")] = None
    reason: Annotated[NoScore | None, doc("Why there is no probability.")] = None
    location: str | None = None
    missing: Annotated[tuple[str, ...], doc("The bundle's inputs that have never arrived.")] = ()
    stale: Annotated[tuple[str, ...], doc("Monitor channels that have stopped arriving.")] = ()
    shadow: Annotated[bool, doc("From a bundle on trial: archived, never published as live.")] = False
    graph_version: Annotated[int | None, doc("DoseFormer: the patient graph that it attended to.")] = None
    neighbours: Annotated[int | None, doc("DoseFormer: how many similar operations it found.")] = None
    similar: Annotated[tuple[Neighbour, ...], doc("DoseFormer: the most similar of them.")] = ()
    attention: Annotated[tuple[Interval, ...], doc("DoseFormer: the intervals that weighed most.")] = ()
    factors: Annotated[tuple[Contribution, ...], doc("GBDT: the leading factors.")] = ()

    @property
    def journal_offset(self) -> int:
        """The offset of the journal entry that caused it."""
        return self.sequence // SEQUENCE_STRIDE


class AlertState(Symbols):
    """The change that an alert event announces."""

    UNKNOWN = auto()
    RAISED = auto()
    ESCALATED = auto()
    CLEARED = auto()


class AlertCause(Symbols):
    """Why an alert was raised, escalated or cleared."""

    UNKNOWN = auto()
    RISK_HIGH = auto()
    RISK_FELL = auto()
    CORRECTED = auto()
    PHASE_ENDED = auto()
    OPERATION_CLOSED = auto()
    OPERATION_CANCELLED = auto()
    NO_LONGER_SCORED = auto()
    MONITOR_SILENT = auto()
    MONITOR_RESUMED = auto()


MONITOR = "monitor"
"""The subject of the technical alert. Every other alert's subject is an outcome."""


class AlertEvent(Record, frozen=True):
    """One change to an alert. An alert is raised once, escalated at most once, and always cleared."""

    event_id: EventId
    alert_id: Annotated[str, doc("The same from raised to cleared.")]
    operation_id: str
    sequence: Annotated[int, doc("For one operation and subject, the highest is the newest.")]
    event_time: Annotated[Instant, doc("The time of the data. Compare it with your clock before paging.")]
    subject: Annotated[str, doc("An outcome, or monitor for the technical alert.")]
    state: AlertState
    cause: AlertCause
    phase: Phase
    data_age_s: Annotated[float, doc("How old the data already was when it was journalled.")]
    location: str | None = None
    risk_event_id: Annotated[str | None, doc("The score that caused it, if a score did.")] = None
    probability: float | None = None
    threshold: Annotated[float | None, doc("The level that the score crossed.")] = None
    bundle: str | None = None
    provenance: Provenance = Provenance.UNKNOWN

    @property
    def journal_offset(self) -> int:
        """The offset of the journal entry that caused it."""
        return self.sequence // SEQUENCE_STRIDE


class Unused(Symbols):
    """Why a journalled input was left out of every score, as a `Notice` gives it."""

    UNKNOWN = auto()
    REPEAT = auto()
    SUPERSEDED = auto()
    LATE = auto()
    IMPLAUSIBLE = auto()
    CUFF_RESENT = auto()
    AFTER_CLOSE = auto()
    OVER_LIMIT = auto()


class Notice(Record, frozen=True):
    """Journalled input that no score used, and why. The input itself stays in the journal."""

    event_id: EventId
    operation_id: str
    journal_offset: JournalOffset
    event_time: Annotated[Instant, doc("The time of the earliest input concerned.")]
    reason: Unused
    count: int
    subject: Annotated[str, doc("A channel, a HIS event's id, or vitals for whole samples.")]
    partitions: Annotated[tuple[int, ...], doc("With offsets, where each input came from.")] = ()
    offsets: tuple[int, ...] = ()


class SetupEvent(Record, frozen=True):
    """From this journal entry on, the operation is scored with these bundles and settings."""

    event_id: EventId
    operation_id: str
    journal_offset: JournalOffset
    setup: Annotated[str, doc("JSON: bundle digests, engine settings and alert policy.")]


class GraphNode(Record, frozen=True):
    """A finished operation in one bundle's patient graph. Version N holds the nodes at offsets below N."""

    event_id: EventId
    operation_id: str
    journal_offset: JournalOffset
    bundle: str
    embedding: Annotated[bytes, doc("In the bundle's own layout.")]
    patient_id: Annotated[str | None, doc("The keyed hash, so that no patient is their own neighbour.")] = (
        None
    )


class BundleCopy(Record, frozen=True):
    """A bundle that a scorer started with, on its way to the archive."""

    digest: str
    files: dict[str, bytes]


Output = RiskEvent | AlertEvent | Notice | SetupEvent | GraphNode
