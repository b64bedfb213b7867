"""The scorer: a shell around the engine. It publishes, then saves state, then lets offsets commit."""

import time
from collections.abc import Collection, Iterable
from itertools import islice, takewhile
from typing import NamedTuple

from aiokafka import TopicPartition

from ..schemas import wire
from ..schemas.journal import JournalEntry, Journalled
from ..schemas.outputs import AlertEvent, GraphNode, Output
from .agent import Arrived
from .changelog import Changelog, Snapshot
from .cluster import Cluster
from .engine import Engine
from .engine.operation import Operation
from .graph import GraphFollower, node_message
from .publisher import Message, Publisher

SAVE_AFTER_S = 120.0
"""A snapshot is as large as hundreds of samples, so redoing two minutes is cheaper than saving more often."""
SAVE_WHEN_IDLE_S = 2.0
SAVES_PER_POLL = 50


class _Unsaved(NamedTuple):
    """An operation's first entry since its last snapshot."""

    partition: TopicPartition
    offset: int
    since_s: float


class Scorer:
    role = "scorer"

    def __init__(self, cluster: Cluster, publisher: Publisher, graph: GraphFollower, engine: Engine) -> None:
        self._cluster, self._publisher, self._graph, self.engine = cluster, publisher, graph, engine
        self._names = cluster.topics
        self.topics: Collection[str] = self._names.read_by()[self.role]
        self._changelog = Changelog(cluster, self._names.changelog, publisher)
        self._unsaved: dict[str, _Unsaved] = {}  # oldest first
        self._busy_at_s = 0.0

    async def assigned(self, partitions: Collection[TopicPartition]) -> None:
        self.engine.operations, self._unsaved = {}, {}
        snapshots = await self._changelog.recover([tp.partition for tp in partitions])
        operations = {s.name: Operation.restore(s.state) for s in snapshots if s.state}
        await self._graph.reach(max((op.status.graph_version or 0 for op in operations.values()), default=0))
        self.engine.operations = operations

    async def handle(self, arrived: dict[TopicPartition, Arrived]) -> None:
        now_s, entries = time.monotonic(), []
        for tp, (records, _) in arrived.items():
            for record in records:
                entry = wire.decode(record.value, JournalEntry)
                entries.append(Journalled(record.offset, entry))
                if entry.operation_id not in self._unsaved:
                    self._unsaved[entry.operation_id] = _Unsaved(tp, record.offset, now_s)
        if entries:
            await self._graph.reach(max(entry.graph_version for _, entry in entries))
            outputs = self.engine.fold(entries)
            await self._publisher.deliver(map(self._message, outputs))
            # Saved at once, so that a successor with other bundles still knows which alerts it has to end.
            await self._save({output.operation_id for output in outputs if isinstance(output, AlertEvent)})
            self._busy_at_s = time.monotonic()
        elif now_s - self._busy_at_s > SAVE_WHEN_IDLE_S:
            await self.flush()
        overdue = takewhile(lambda name: now_s - self._unsaved[name].since_s > SAVE_AFTER_S, self._unsaved)
        await self._save(list(islice(overdue, SAVES_PER_POLL + len(entries) // 20)))

    async def flush(self) -> None:
        while self._unsaved:
            await self._save(list(islice(self._unsaved, 10 * SAVES_PER_POLL)))

    def unfinished(self) -> dict[TopicPartition, int]:
        return {first.partition: first.offset for first in reversed(self._unsaved.values())}

    def full(self) -> Collection[TopicPartition]:
        return ()

    def _message(self, output: Output) -> Message:
        if isinstance(output, GraphNode):
            return node_message(self._cluster, output)
        topic = self._names.of(output)
        framing = wire.SINGLE_OBJECT if topic == self._names.audit else self._cluster.framing
        return Message(topic, output.operation_id.encode(), wire.encode(output, framing))

    async def _save(self, names: Collection[str]) -> None:
        if names:
            await self._changelog.save(self._snapshots(names))
            for name in names:
                del self._unsaved[name]

    def _snapshots(self, names: Iterable[str]) -> Iterable[Snapshot]:
        for name in names:
            partition, operation = self._unsaved[name].partition.partition, self.engine.operations.get(name)
            if operation is None:
                yield Snapshot(name, partition, 0, None)
            else:
                yield Snapshot(name, partition, operation.status.offset, operation.snapshot())
