"""The scorer: a shell around the engine. It publishes, then saves state, then lets offsets commit.

Alerts alone go the other way: saved inside the snapshot, then published. Whoever takes over therefore knows
every alert that a consumer may have seen, and ends it even under other bundles.
"""

import asyncio
import time
from collections.abc import Collection, Iterable, Sequence
from itertools import islice, takewhile
from math import ceil
from typing import NamedTuple

import msgspec
from aiokafka import ConsumerRecord, TopicPartition

from ...schemas import internal, wire
from ...schemas.journal import JournalEntry, Journalled
from ...schemas.outputs import AlertEvent, GraphNode, Notice, Output, RiskEvent, SetupEvent
from ...schemas.record import SECOND
from ..engine import Engine, Setup
from ..engine.entry_processor import Planned
from ..engine.operation import Operation
from ..kafka import metrics
from ..kafka.admin import read_to_end
from ..kafka.agent import Agent, Arrived, read_own, yielding_chunks
from ..kafka.changelog import Changelog, Snapshot
from ..kafka.cluster import Cluster
from ..publisher import Message, Publisher
from .admission import without_room
from .graph import GraphFollower, node_message

SAVE_AFTER_S = 120.0
"""A snapshot is as large as hundreds of samples, so redoing two minutes is cheaper than saving more often."""
SAVE_ALL_IN_S = 30.0
SAVE_WHEN_IDLE_S = 2.0
SAVES_AT_ONCE = 500
RESTORES_PER_TURN = 20
STEPS_PER_TURN, TURN_S = 1_000, 0.2
"""A fetch can call for far more, and folding it whole would take gigabytes and hold up heartbeats."""

_GONE = b""
"""The state of an operation that the engine does not hold. It is deleted only once its entries are committed,
because otherwise a successor could read the second half of an operation as if it were all of it."""


class _Unsaved(NamedTuple):
    """An operation's first entry since its last snapshot."""

    partition: TopicPartition
    offset: int
    since_s: float


class Scorer:
    role = "scorer"

    def __init__(
        self, cluster: Cluster, publisher: Publisher, graph: GraphFollower, engine: Engine, max_open: int
    ) -> None:
        self._cluster, self._publisher, self._graph, self.engine = cluster, publisher, graph, engine
        self._names, self._max_open = cluster.topics, max_open
        self.topics: Collection[str] = self._names.read_by()[self.role]
        self.changelog = Changelog(cluster, self._names.changelog, publisher)
        self.agent = Agent(cluster, self, publisher)
        self._unsaved: dict[str, _Unsaved] = {}  # oldest first
        self._unsent: dict[str, list[bytes]] = {}
        self._gone: dict[str, Snapshot] = {}
        self._reached: dict[TopicPartition, int] = {}
        self._busy_at_s = self._looked_at_s = 0.0

    async def assigned(self, partitions: Collection[TopicPartition]) -> None:
        self.engine.operations, self._unsaved, self._unsent = {}, {}, {}
        snapshots = await self.changelog.recover([tp.partition for tp in partitions])
        self._gone = {s.name: s._replace(unsent=()) for s in snapshots if s.state == _GONE}
        await self._send_alerts((s.name, s.unsent) for s in snapshots)
        await self.changelog.save(s._replace(unsent=()) for s in snapshots if s.unsent)
        operations: dict[str, Operation] = {}
        async for piece in yielding_chunks(snapshots, RESTORES_PER_TURN):
            operations |= {s.name: Operation.restore(s.state) for s in piece if s.state}
        await self._graph.wait_for_version(
            max((op.status.graph_version or 0 for op in operations.values()), default=0)
        )
        self.engine.operations = operations

    async def flaw_in_rebuilding(self) -> str | None:
        prefix = wire.SINGLE_OBJECT.header(SetupEvent)
        setups = {
            wire.decode(record.value, SetupEvent).setup
            async for record in read_to_end(self._cluster, self._names.audit)
            if record.value and record.value.startswith(prefix)
        }
        if any(msgspec.json.decode(setup, type=Setup) != self.engine.setup for setup in setups):
            return "parts of it were scored with other bundles or settings, whose open alerts would never end"
        return None

    async def handle(self, arrived: dict[TopicPartition, Arrived]) -> None:
        now_s = time.monotonic()
        read = [
            entry
            for tp, (records, _) in arrived.items()
            for r in records
            if (entry := self._read(tp, r, now_s))
        ]
        if read:
            await self._score(read)
            self._busy_at_s = time.monotonic()
        if self._unsent:
            await self.changelog.save(self._snapshots(self._unsent))
            if await self.agent.still_owner():  # so any later owner will find these snapshots
                await self._send_alerts(self._unsent.items())
                self._unsent = {}
        if not read and now_s - self._busy_at_s > SAVE_WHEN_IDLE_S:
            await self.flush()
        await self._save_overdue(now_s)
        await self._forget()

    async def flush(self) -> None:
        while names := list(islice((n for n in self._unsaved if n not in self._unsent), SAVES_AT_ONCE)):
            await self._save(names)

    def unfinished(self) -> dict[TopicPartition, int]:
        return {first.partition: first.offset for first in reversed(self._unsaved.values())}

    def full(self) -> Collection[TopicPartition]:
        return ()

    def _read(self, tp: TopicPartition, record: ConsumerRecord, now_s: float) -> Journalled | None:
        self._reached[tp] = record.offset
        if (entry := read_own(record, JournalEntry, internal.decode)) is None:
            return None
        name = entry.operation_id
        if name in self._gone and record.offset <= self._gone[name].offset:
            return None
        if name not in self._unsaved:
            self._unsaved[name] = _Unsaved(tp, record.offset, now_s)
        return Journalled(record.offset, entry)

    async def _score(self, entries: Sequence[Journalled]) -> None:
        if refused := without_room(self.engine.operations, entries, self._max_open):
            cause = f"no room for another open operation under --max-open-operations {self._max_open}"
            await self._publisher.deliver(
                self.agent.dead_letter(
                    self._unsaved[name].partition, offset, "too-many-operations", cause, name.encode()
                )
                for offset, entry in entries
                if (name := entry.operation_id) in refused
            )
            await self._save(refused)  # so that a successor with more room still skips these entries
            entries = [journalled for journalled in entries if journalled.entry.operation_id not in refused]
        await self._graph.wait_for_version(max((entry.graph_version for _, entry in entries), default=0))
        first, plan, began_s = 0, list[Planned](), time.monotonic()
        for end, entry in enumerate(entries, 1):
            plan += self.engine.plan((entry,))
            if end == len(entries) or len(plan) >= STEPS_PER_TURN or time.monotonic() - began_s > TURN_S:
                await self._carry_out(plan, entries[first:end])
                if end < len(entries):
                    await asyncio.sleep(0)
                first, plan, began_s = end, [], time.monotonic()

    async def _carry_out(self, plan: list[Planned], entries: Sequence[Journalled]) -> None:
        outputs = list(self.engine.carry_out(plan))
        await self._publisher.deliver(self._message(o) for o in outputs if not isinstance(o, AlertEvent))
        for output in outputs:
            if isinstance(output, AlertEvent):
                encoded = wire.encode(output, self._cluster.framing)
                self._unsent.setdefault(output.operation_id, []).append(encoded)
        _measure(entries, outputs)

    def _message(self, output: Output) -> Message:
        if isinstance(output, GraphNode):
            return node_message(self._cluster, output)
        topic = self._names.of(output)
        framing = wire.SINGLE_OBJECT if topic == self._names.audit else self._cluster.framing
        return Message(topic, output.operation_id.encode(), wire.encode(output, framing))

    async def _send_alerts(self, unsent: Iterable[tuple[str, Sequence[bytes]]]) -> None:
        await self._publisher.deliver(
            Message(self._names.alerts, name.encode(), alert) for name, alerts in unsent for alert in alerts
        )

    async def _save_overdue(self, now_s: float) -> None:
        """A few at a time, because operations that a worker took over together fall due together."""
        held = max(len(self._unsaved), len(self.engine.operations))
        if (quota := held * (now_s - self._looked_at_s) / SAVE_ALL_IN_S) >= 1:
            self._looked_at_s = now_s
            overdue = takewhile(
                lambda name: now_s - self._unsaved[name].since_s > SAVE_AFTER_S, self._unsaved
            )
            await self._save(list(islice(overdue, min(ceil(quota), SAVES_AT_ONCE))))

    async def _save(self, names: Collection[str]) -> None:
        if names := [name for name in names if name not in self._unsent]:
            await self.changelog.save(self._snapshots(names))
            for name in names:
                del self._unsaved[name]

    def _snapshots(self, names: Iterable[str]) -> Iterable[Snapshot]:
        for name in names:
            tp, unsent = self._unsaved[name].partition, tuple(self._unsent.get(name, ()))
            if operation := self.engine.operations.get(name):
                self._gone.pop(name, None)
                yield Snapshot(name, tp.partition, operation.status.offset, operation.snapshot(), unsent)
            else:
                self._gone[name] = Snapshot(name, tp.partition, self._reached[tp], _GONE, unsent)
                yield self._gone[name]

    async def _forget(self) -> None:
        committed = {tp.partition: offset for tp, offset in self.agent.committed.items()}
        if passed := [name for name, gone in self._gone.items() if gone.offset < committed[gone.partition]]:
            await self.changelog.save(self._gone.pop(name)._replace(state=None) for name in passed)


def _measure(entries: Sequence[Journalled], outputs: Sequence[Output]) -> None:
    if not outputs:
        return
    now_s, causes = time.time(), {(entry.operation_id, offset): entry for offset, entry in entries}
    for output in outputs:
        if isinstance(output, RiskEvent):
            cause = causes[output.operation_id, output.journal_offset]
            if not (cause.is_clock or output.shadow):
                at = cause.samples.last_at if cause.samples else cause.facts[-1].event.known_at
                metrics.INPUT_TO_RISK.observe(max(now_s - at / SECOND, 0))
        elif isinstance(output, AlertEvent):
            metrics.ALERTS.labels(output.subject, output.state.lower()).inc()
        elif isinstance(output, Notice):
            metrics.UNUSED.labels(output.reason.lower()).inc(output.count)
