"""The sink: archives the journal and every output. Offsets commit only after the database has."""

import asyncio
import logging
from collections.abc import Collection

from aiokafka import ConsumerRecord, TopicPartition
from sqlalchemy.exc import InterfaceError, OperationalError

from ..schemas import wire
from ..schemas.dead_letters import DeadLetter
from ..schemas.journal import JournalEntry, Journalled
from ..schemas.outputs import BundleCopy, GraphNode, Output
from ..schemas.record import InvalidInput
from ..storage.archive import Archive
from ..storage.database import migrate
from ..storage.writes import Batch
from .agent import Arrived
from .cluster import Cluster

log = logging.getLogger(__name__)

RETRY_S = 1.0


class Sink:
    role = "sink"

    def __init__(self, cluster: Cluster, archive: Archive) -> None:
        names = self._names = cluster.topics
        self._public = names.pain_risk, names.surgical_risk, names.alerts
        self.topics: Collection[str] = names.read_by()[self.role]
        self._framing, self._archive = cluster.framing, archive
        self._migrated = False
        self._batch = Batch()
        self._first: dict[TopicPartition, int] = {}
        self._down = False

    async def assigned(self, partitions: Collection[TopicPartition]) -> None:
        self._batch, self._first = Batch(), {}

    async def handle(self, arrived: dict[TopicPartition, Arrived]) -> None:
        for tp, (records, _) in arrived.items():
            for record in records:
                self._first.setdefault(tp, record.offset)
                self._add(record)
        if self._first or not self._migrated:
            await self.flush()
            if self._down:
                await asyncio.sleep(RETRY_S)

    async def flush(self) -> None:
        try:
            await asyncio.to_thread(self._write)
        except (OperationalError, InterfaceError) as error:
            if not self._down:
                log.warning("the archive is away, and will catch up: %s", str(error.orig).partition("\n")[0])
            self._down = True
        else:
            self._batch, self._first, self._down = Batch(), {}, False

    def unfinished(self) -> dict[TopicPartition, int]:
        return self._first

    def full(self) -> Collection[TopicPartition]:
        return self._first.keys()

    def _write(self) -> None:
        if not self._migrated:
            migrate(self._archive.engine)
            self._migrated = True
        self._archive.write(self._batch)

    def _add(self, record: ConsumerRecord) -> None:
        batch, key, value = self._batch, record.key, record.value
        try:
            if record.topic == self._names.dead_letters:
                batch.add_dead_letter(DeadLetter.read(key, value, record.headers, record.timestamp))
            elif value is not None:  # a node that leaves the graph stays in the archive, for replay
                self._add_decoded(record)
        except InvalidInput as fault:  # someone else wrote to one of our topics
            source = record.topic, record.partition, record.offset
            batch.add_dead_letter(
                DeadLetter(*source, record.timestamp, fault.reason, fault.message, key, value)
            )

    def _add_decoded(self, record: ConsumerRecord) -> None:
        framing = self._framing if record.topic in self._public else wire.SINGLE_OBJECT
        decoded = wire.decode_any(record.value, framing)
        payload = record.value if framing is wire.SINGLE_OBJECT else None
        if isinstance(decoded, JournalEntry):
            self._batch.add_entry(Journalled(record.offset, decoded), payload)
        elif isinstance(decoded, GraphNode):
            self._batch.add_node(record.offset, decoded, payload)
        elif isinstance(decoded, BundleCopy):
            self._batch.add_bundle(decoded)
        elif isinstance(decoded, Output):
            self._batch.add_output(decoded, payload)
        else:
            raise InvalidInput("wrong-record", f"a {type(decoded).__name__} does not belong on this topic")
