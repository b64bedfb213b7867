"""What would have been published, had these bundles or this policy been running."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import msgspec

from ...models.model import Identity
from ...schemas.journal import Journalled
from ...schemas.outputs import MONITOR, AlertEvent, AlertState, Output, RiskEvent
from ...schemas.record import InvalidInput
from ...streams.engine import AlertPolicy, EngineSettings, Setup
from .lineage import Change, follow, lineages, missing_bundles, recorded
from .pool import OnOperationsDone, chunked, map_chunks
from .source import ReplaySource

COUNTS = ("scores", "without_score", "alerts", "operations_alerted")


@dataclass
class ReplayCounts:
    """What a replay would have published: the monitor's alerts, and each bundle's `COUNTS`."""

    operations: int = 0
    never_scored: int = 0
    """Left out, because no bundle was named and none is on record for them."""
    monitor_alerts: int = 0
    bundles: dict[Identity, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, other: "ReplayCounts") -> None:
        self.operations += other.operations
        self.never_scored += other.never_scored
        self.monitor_alerts += other.monitor_alerts
        for identity, counts in other.bundles.items():
            self.bundles[identity].update(counts)

    def figures(self) -> dict[str, Any]:
        """The counts as plain values, ready for JSON."""
        return {
            "operations": self.operations,
            "never_scored": self.never_scored,
            "monitor_alerts": self.monitor_alerts,
            "bundles": [
                identity._asdict() | {name: counts[name] for name in COUNTS}
                for identity, counts in self.bundles.items()
            ],
        }


def side_by_side(
    identities: Iterable[Identity], settings: EngineSettings, policy: AlertPolicy
) -> list[Setup]:
    """The fewest setups in which every bundle is live: one setup can alert on one bundle for each outcome."""
    lanes: list[dict[str, str]] = []
    for identity in dict.fromkeys(identities):
        lane = next((lane for lane in lanes if identity.outcome not in lane), None)
        if lane is None:
            lane = {}
            lanes.append(lane)
        lane[identity.outcome] = identity.digest
    return [Setup(tuple(lane.values()), (), settings, policy) for lane in lanes]


def require_recorded(source: ReplaySource, operation_ids: Sequence[str]) -> None:
    """Refuse operations of which none has a setup on record.

    Replaying nothing must not pass for a run that raised no alert.
    """
    if not any(any(recorded(source, chunk).values()) for chunk in chunked(operation_ids)):
        raise InvalidInput(
            "bad-setting",
            f"none of the {len(operation_ids):,} operations was scored live, so no bundle is on record: "
            "name one with --model",
        )


def replay(
    source: ReplaySource,
    operation_ids: Sequence[str],
    setups: Sequence[Setup] = (),
    policy: AlertPolicy | None = None,
    out: BinaryIO | None = None,
    processes: int | None = None,
    progress: OnOperationsDone | None = None,
) -> ReplayCounts:
    """Run the operations through the engine under each of `setups`, and count what comes out.

    Without `setups`, each operation follows its recorded ones, with `policy` in place of theirs if given.
    `out` gets every risk event and alert as a line of JSON.
    """
    total = ReplayCounts()
    job = _Trial(source, setups, policy, keep_events=bool(out))
    for tally, lines in map_chunks(job, operation_ids, processes, progress):
        total.add(tally)
        if out:
            out.write(lines)
    return total


@dataclass
class _Trial:
    """A job for `map_chunks`. A lane is what one setup gives for each operation."""

    source: ReplaySource
    setups: Sequence[Setup]
    policy: AlertPolicy | None
    keep_events: bool

    def __call__(self, operation_ids: Sequence[str]) -> tuple[ReplayCounts, bytes]:
        """The chunk's counts, and its events as JSON lines if they are kept."""
        first, *others = self._lanes(operation_ids)
        tally = ReplayCounts(operations=len(first), never_scored=len(operation_ids) - len(first))
        events: list[dict[str, Any]] = []
        for operation_id, outputs in first.items():
            # Every lane hears the same silence, so the first speaks for the monitor.
            for lane in others:
                outputs += [event for event in lane[operation_id] if not _of_monitor(event)]
            self._count(outputs, tally)
            if self.keep_events:
                kept = (event for event in outputs if isinstance(event, RiskEvent | AlertEvent))
                events += ({"type": type(event).__name__, **msgspec.structs.asdict(event)} for event in kept)
        return tally, msgspec.json.Encoder().encode_lines(events)

    def _lanes(self, operation_ids: Sequence[str]) -> list[dict[str, list[Output]]]:
        """A lane for each setup. Without setups there is one, in which each operation follows its own."""
        if not self.setups:
            return [follow(self.source, self._as_recorded(operation_ids))]
        journals = list(self.source.archive.journals(operation_ids))
        lanes = []
        for setup in self.setups:
            runs = [(journal, [Change(0, setup)]) for journal in journals]
            lanes.append(follow(self.source, runs))
        return lanes

    def _as_recorded(self, operation_ids: Sequence[str]) -> list[tuple[list[Journalled], list[Change]]]:
        """Each scored operation's journal, with its fullest lineage under the trial's policy."""
        lineage_of = {}
        for operation_id, changes in recorded(self.source, operation_ids).items():
            missing = missing_bundles(self.source, changes)
            if missing:
                raise InvalidInput(
                    "bad-bundle",
                    f"operation {operation_id} was scored by bundle {min(missing)}, which is not archived",
                )
            if changes:
                lineage_of[operation_id] = [
                    Change(offset, msgspec.structs.replace(setup, policy=self.policy or setup.policy))
                    for offset, setup in next(lineages(changes))
                ]
        journals = self.source.archive.journals(list(lineage_of))
        return [(journal, lineage_of[journal[0].entry.operation_id]) for journal in journals]

    def _count(self, outputs: list[Output], tally: ReplayCounts) -> None:
        """Add one operation's scores and raised alerts to the tally."""
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for event in outputs:
            if isinstance(event, RiskEvent):
                counts[event.bundle]["without_score" if event.probability is None else "scores"] += 1
            elif isinstance(event, AlertEvent) and event.state is AlertState.RAISED:
                if event.subject == MONITOR:
                    tally.monitor_alerts += 1
                elif event.bundle:
                    counts[event.bundle]["alerts"] += 1
                    counts[event.bundle]["operations_alerted"] = 1
        for digest, counted in counts.items():
            tally.bundles[self.source.model(digest).identity].update(counted)


def _of_monitor(event: Output) -> bool:
    return isinstance(event, AlertEvent) and event.subject == MONITOR
