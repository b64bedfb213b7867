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
from .admission import refused_operations
from .graph import GraphFollower, node_message

SAVE_AFTER_S = 120.0
"""A snapshot is as large as hundreds of samples, so redoing two minutes is cheaper than saving more often."""
SAVE_ALL_IN_S = 30.0
SAVE_WHEN_IDLE_S = 2.0
SAVES_AT_ONCE = 500
RESTORES_PER_TURN = 20
STEPS_PER_TURN = 1_000
"""A fetch can call for far more, and folding it whole would take gigabytes and hold up heartbeats."""
TURN_S = 0.2
"""Planning also stops after this long, however few steps it has."""

_GONE = b""
"""The state of an operation that the engine does not hold. It is deleted only once its entries are committed,
because otherwise a successor could read the second half of an operation as if it were all of it."""


class _Unsaved(NamedTuple):
    """An operation's first entry since its last snapshot."""

    partition: TopicPartition
    offset: int
    since_s: float


class Scorer:
    """The stage that folds the journal through the engine, and publishes what comes out.

    An entry is finished only once its operation has a snapshot, so a successor scores again from the oldest
    entry that has none.
    """

    role = "scorer"

    def __init__(
        self, cluster: Cluster, publisher: Publisher, graph: GraphFollower, engine: Engine, max_open: int
    ) -> None:
        self._cluster = cluster
        self._publisher = publisher
        self._graph = graph
        self.engine = engine
        self._names = cluster.topics
        self._max_open = max_open
        self.topics: Collection[str] = self._names.read_by()[self.role]
        self.changelog = Changelog(cluster, self._names.changelog, publisher)
        self.agent = Agent(cluster, self, publisher)
        self._unsaved: dict[str, _Unsaved] = {}
        """The operations that have entries since their last snapshot, oldest first."""
        self._unsent: dict[str, list[bytes]] = {}
        """Each operation's encoded alerts that have yet to be published."""
        self._gone: dict[str, Snapshot] = {}
        """The `_GONE` snapshots that are still on the changelog."""
        self._last_offsets: dict[TopicPartition, int] = {}
        self._busy_at_s = 0.0
        self._looked_at_s = 0.0

    async def assigned(self, partitions: Collection[TopicPartition]) -> None:
        """Restore these partitions' operations, first publishing any alerts that their snapshots hold."""
        self.engine.operations = {}
        self._unsaved = {}
        self._unsent = {}
        snapshots = await self.changelog.recover([tp.partition for tp in partitions])
        self._gone = {
            snapshot.name: snapshot._replace(unsent=()) for snapshot in snapshots if snapshot.state == _GONE
        }
        await self._send_alerts((snapshot.name, snapshot.unsent) for snapshot in snapshots)
        await self.changelog.save(snapshot._replace(unsent=()) for snapshot in snapshots if snapshot.unsent)
        operations: dict[str, Operation] = {}
        async for chunk in yielding_chunks(snapshots, RESTORES_PER_TURN):
            for snapshot in chunk:
                if snapshot.state:
                    operations[snapshot.name] = Operation.restore(snapshot.state)
        versions = (operation.status.graph_version or 0 for operation in operations.values())
        await self._graph.wait_for_version(max(versions, default=0))
        self.engine.operations = operations

    async def flaw_in_rebuilding(self) -> str | None:
        """Why a rebuild would differ, if the audit topic shows any setup other than the present one."""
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
        """Score a poll's entries, publish their alerts, and save the snapshots that are due."""
        now_s = time.monotonic()
        entries = []
        for tp, (records, _) in arrived.items():
            for record in records:
                entry = self._read(tp, record, now_s)
                if entry:
                    entries.append(entry)
        if entries:
            admitted = await self._admit(entries)
            await self._score(admitted)
            self._busy_at_s = time.monotonic()
        if self._unsent:
            await self._save_and_send_alerts()
        if not entries and now_s - self._busy_at_s > SAVE_WHEN_IDLE_S:
            await self.flush()
        await self._save_overdue(now_s)
        await self._delete_gone()

    async def flush(self) -> None:
        """Save every unsaved operation, except those whose alerts have yet to be published."""
        while True:
            savable = (operation_id for operation_id in self._unsaved if operation_id not in self._unsent)
            operation_ids = list(islice(savable, SAVES_AT_ONCE))
            if not operation_ids:
                return
            await self._save(operation_ids)

    def unfinished(self) -> dict[TopicPartition, int]:
        """The offset of each partition's oldest entry that is in no snapshot."""
        return {first.partition: first.offset for first in reversed(self._unsaved.values())}

    def full(self) -> Collection[TopicPartition]:
        return ()

    def _read(self, tp: TopicPartition, record: ConsumerRecord, now_s: float) -> Journalled | None:
        """The record's entry, with its operation noted as unsaved.

        It is None for a record that periop did not write, or that a `_GONE` snapshot already covers.
        """
        self._last_offsets[tp] = record.offset
        entry = read_own(record, JournalEntry, internal.decode)
        if entry is None:
            return None
        operation_id = entry.operation_id
        if operation_id in self._gone and record.offset <= self._gone[operation_id].offset:
            return None
        if operation_id not in self._unsaved:
            self._unsaved[operation_id] = _Unsaved(tp, record.offset, now_s)
        return Journalled(record.offset, entry)

    async def _admit(self, entries: Sequence[Journalled]) -> Sequence[Journalled]:
        """The entries whose operations there is room for. Each of the rest gets a dead letter."""
        refused = refused_operations(self.engine.operations, entries, self._max_open)
        if not refused:
            return entries
        cause = f"no room for another open operation under --max-open-operations {self._max_open}"
        await self._publisher.deliver(
            self.agent.dead_letter(
                tp=self._unsaved[entry.operation_id].partition,
                offset=offset,
                reason="too-many-operations",
                message=cause,
                key=entry.operation_id.encode(),
            )
            for offset, entry in entries
            if entry.operation_id in refused
        )
        await self._save(refused)  # so that a successor with more room still skips these entries
        return [journalled for journalled in entries if journalled.entry.operation_id not in refused]

    async def _score(self, entries: Sequence[Journalled]) -> None:
        """Fold the entries through the engine, in turns short enough to let other tasks run between."""
        graph_version = max((entry.graph_version for _, entry in entries), default=0)
        await self._graph.wait_for_version(graph_version)
        first = 0
        plan: list[Planned] = []
        began_s = time.monotonic()
        for end, entry in enumerate(entries, 1):
            plan += self.engine.plan((entry,))
            is_last = end == len(entries)
            if is_last or len(plan) >= STEPS_PER_TURN or time.monotonic() - began_s > TURN_S:
                await self._carry_out(plan, entries[first:end])
                if not is_last:
                    await asyncio.sleep(0)
                first = end
                plan = []
                began_s = time.monotonic()

    async def _carry_out(self, plan: list[Planned], entries: Sequence[Journalled]) -> None:
        """Run a plan and publish its outputs, but keep its alerts until they have been saved."""
        outputs = list(self.engine.carry_out(plan))
        await self._publisher.deliver(
            self._message(output) for output in outputs if not isinstance(output, AlertEvent)
        )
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

    async def _save_and_send_alerts(self) -> None:
        """Save the unsent alerts in their operations' snapshots, then publish them if we are still owner."""
        await self.changelog.save(self._snapshots(self._unsent))
        if await self.agent.still_owner():  # so any later owner will find these snapshots
            await self._send_alerts(self._unsent.items())
            self._unsent = {}

    async def _send_alerts(self, unsent: Iterable[tuple[str, Sequence[bytes]]]) -> None:
        await self._publisher.deliver(
            Message(self._names.alerts, operation_id.encode(), alert)
            for operation_id, alerts in unsent
            for alert in alerts
        )

    async def _save_overdue(self, now_s: float) -> None:
        """Save some of the operations that have gone unsaved for longer than `SAVE_AFTER_S`.

        It takes a few at a time, because operations that a worker took over together fall due together.
        """
        held = max(len(self._unsaved), len(self.engine.operations))
        quota = held * (now_s - self._looked_at_s) / SAVE_ALL_IN_S
        if quota < 1:
            return
        self._looked_at_s = now_s

        def is_overdue(operation_id: str) -> bool:
            return now_s - self._unsaved[operation_id].since_s > SAVE_AFTER_S

        overdue = takewhile(is_overdue, self._unsaved)
        count = min(ceil(quota), SAVES_AT_ONCE)
        await self._save(list(islice(overdue, count)))

    async def _save(self, operation_ids: Collection[str]) -> None:
        """Save these operations so that their entries can commit, except any that have unsent alerts."""
        savable = [operation_id for operation_id in operation_ids if operation_id not in self._unsent]
        if savable:
            await self.changelog.save(self._snapshots(savable))
            for operation_id in savable:
                del self._unsaved[operation_id]

    def _snapshots(self, operation_ids: Iterable[str]) -> Iterable[Snapshot]:
        """A snapshot of each operation. One that the engine does not hold is noted as gone."""
        for operation_id in operation_ids:
            tp = self._unsaved[operation_id].partition
            unsent = tuple(self._unsent.get(operation_id, ()))
            operation = self.engine.operations.get(operation_id)
            if operation:
                self._gone.pop(operation_id, None)
                yield Snapshot(
                    operation_id, tp.partition, operation.status.offset, operation.snapshot(), unsent
                )
            else:
                gone = Snapshot(operation_id, tp.partition, self._last_offsets[tp], _GONE, unsent)
                self._gone[operation_id] = gone
                yield gone

    async def _delete_gone(self) -> None:
        """Delete the `_GONE` snapshots whose entries have all been committed."""
        committed = {tp.partition: offset for tp, offset in self.agent.committed.items()}
        passed = [gone for gone in self._gone.values() if gone.offset < committed[gone.partition]]
        for gone in passed:
            del self._gone[gone.name]
        if passed:
            await self.changelog.save(gone._replace(state=None) for gone in passed)


def _measure(entries: Sequence[Journalled], outputs: Sequence[Output]) -> None:
    """Count the alerts and the unused inputs, and time each risk event from the input that caused it."""
    if not outputs:
        return
    now_s = time.time()
    causes = {(entry.operation_id, offset): entry for offset, entry in entries}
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
