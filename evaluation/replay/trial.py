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
class Tally:
    operations: int = 0
    never_scored: int = 0
    """Left out, because no bundle was named and none is on record for them."""
    monitor_alerts: int = 0
    bundles: dict[Identity, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, other: "Tally") -> None:
        self.operations += other.operations
        self.never_scored += other.never_scored
        self.monitor_alerts += other.monitor_alerts
        for identity, counts in other.bundles.items():
            self.bundles[identity].update(counts)

    def figures(self) -> dict[str, Any]:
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
            lanes.append(lane := {})
        lane[identity.outcome] = identity.digest
    return [Setup(tuple(lane.values()), (), settings, policy) for lane in lanes]


def require_recorded(source: ReplaySource, operation_ids: Sequence[str]) -> None:
    """Replaying nothing must not pass for a run that raised no alert."""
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
) -> Tally:
    """Without `setups`, each operation follows its recorded ones, with `policy` in place of theirs if given.

    `out` gets every risk event and alert as a line of JSON.
    """
    total = Tally()
    for tally, lines in map_chunks(
        _Trial(source, setups, policy, bool(out)), operation_ids, processes, progress
    ):
        total.add(tally)
        if out:
            out.write(lines)
    return total


@dataclass
class _Trial:
    source: ReplaySource
    setups: Sequence[Setup]
    policy: AlertPolicy | None
    keep_events: bool

    def __call__(self, operation_ids: Sequence[str]) -> tuple[Tally, bytes]:
        if self.setups:
            journals = list(self.source.archive.journals(operation_ids))
            lanes = [
                follow(self.source, [(j, [Change(0, setup)]) for j in journals]) for setup in self.setups
            ]
        else:
            lanes = [follow(self.source, self._as_recorded(operation_ids))]
        tally = Tally(len(lanes[0]), len(operation_ids) - len(lanes[0]))
        events: list[dict[str, Any]] = []
        for key in lanes[0]:
            # Every lane hears the same silence, so the first speaks for the monitor.
            outputs = [e for i, lane in enumerate(lanes) for e in lane[key] if not (i and _of_monitor(e))]
            self._count(outputs, tally)
            if self.keep_events:
                kept = (e for e in outputs if isinstance(e, RiskEvent | AlertEvent))
                events += ({"type": type(e).__name__, **msgspec.structs.asdict(e)} for e in kept)
        return tally, msgspec.json.Encoder().encode_lines(events)

    def _as_recorded(self, operation_ids: Sequence[str]) -> list[tuple[list[Journalled], list[Change]]]:
        courses = {}
        for key, changes in recorded(self.source, operation_ids).items():
            if missing := missing_bundles(self.source, changes):
                raise InvalidInput(
                    "bad-bundle",
                    f"operation {key} was scored by bundle {min(missing)}, which is not archived",
                )
            if changes:
                courses[key] = [
                    Change(offset, msgspec.structs.replace(setup, policy=self.policy or setup.policy))
                    for offset, setup in next(lineages(changes))
                ]
        return [(j, courses[j[0].entry.operation_id]) for j in self.source.archive.journals(list(courses))]

    def _count(self, outputs: list[Output], tally: Tally) -> None:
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
