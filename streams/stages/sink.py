"""The sink: archives the journal and every output. Offsets commit only after the database has."""

import asyncio
import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

from aiokafka import ConsumerRecord, TopicPartition
from sqlalchemy.exc import DBAPIError

from ...schemas import internal, wire
from ...schemas.dead_letters import DeadLetter
from ...schemas.formats import UnknownFormat
from ...schemas.journal import JournalEntry
from ...schemas.outputs import BundleCopy, GraphNode, Output
from ...schemas.record import InvalidInput, Record
from ...storage.archive import Archive
from ...storage.database import first_line, migrate, refuses_row
from ...storage.erasure import erased_among
from ...storage.pins import Pins, pin_archive
from ...storage.writes import Batch
from ..kafka import metrics
from ..kafka.agent import Arrived, unreadable, yielding_chunks
from ..kafka.cluster import Cluster
from ..kafka.wall_clock import wall_clock
from ..publisher import Publisher
from .graph import node_tombstone

log = logging.getLogger(__name__)

RETRY_S = 1.0
RECORDS_PER_TURN = 1_000

_DecodedRecord = tuple[ConsumerRecord, Record | DeadLetter]
"""A Kafka record and what it holds."""


class _DecodedPoll(NamedTuple):
    """One poll's decoded records, and the offset at which it began in each partition that had any."""

    first_offsets: dict[TopicPartition, int]
    records: list[_DecodedRecord]


class Sink:
    """The stage that writes the journal, the outputs and the dead letters to the archive.

    While the database is away it keeps what it has read, pauses those partitions and tries again.
    """

    role = "sink"

    def __init__(self, cluster: Cluster, publisher: Publisher, archive: Archive, pins: Pins) -> None:
        self._names = cluster.topics
        self._public_topics = self._names.pain_risk, self._names.surgical_risk, self._names.alerts
        self.topics: Collection[str] = self._names.read_by()[self.role]
        self._cluster = cluster
        self._publisher = publisher
        self._archive = archive
        self._pins = pins
        self._opened = False
        self._unwritten: list[_DecodedPoll] = []
        self._writing: asyncio.Task[None] | None = None
        self.away = False
        """The last write failed, and will be tried again."""

    async def assigned(self, partitions: Collection[TopicPartition]) -> None:
        await self._finish_writing()
        self._unwritten = []

    async def handle(self, arrived: dict[TopicPartition, Arrived]) -> None:
        """Decode a poll and write it. With a backlog, the write goes on in the background."""
        poll = await self._decode_poll(arrived)
        await self._finish_writing()
        if poll.first_offsets:
            self._unwritten.append(poll)
        has_backlog = any(behind for _, behind in arrived.values())
        if poll.first_offsets and has_backlog and not self.away:
            self._writing = asyncio.create_task(self._write_unwritten())  # while the next poll is decoded
        elif self._unwritten or self.away or not self._opened:
            await self.flush()
            if self.away:
                await asyncio.sleep(RETRY_S)

    async def flush(self) -> None:
        await self._finish_writing()
        await self._write_unwritten()

    def unfinished(self) -> dict[TopicPartition, int]:
        return {tp: offset for poll in reversed(self._unwritten) for tp, offset in poll.first_offsets.items()}

    def full(self) -> Collection[TopicPartition]:
        return self.unfinished().keys() if self.away else ()

    async def _finish_writing(self) -> None:
        """Wait for the background write, if there is one."""
        writing = self._writing
        if writing:
            self._writing = None
            await writing

    async def _write_unwritten(self) -> None:
        """Write every poll that waits. If the database is away, keep them for the next try."""
        waiting = [record for poll in self._unwritten for record in poll.records]
        try:
            erased = await asyncio.to_thread(self._write, waiting)
        except DBAPIError as error:
            if not self.away:
                log.warning("the archive is away, and will catch up: %s", first_line(error))
            self.away = True
            return
        # An operation that was erased while it was open still becomes a node when it closes.
        nodes = (record for record, decoded in erased if isinstance(decoded, GraphNode))
        await self._publisher.deliver(node_tombstone(self._cluster, record.key) for record in nodes)
        if self.away:
            log.info("the archive is back")
        self._unwritten = []
        self.away = False

    async def _decode_poll(self, arrived: dict[TopicPartition, Arrived]) -> _DecodedPoll:
        first_offsets = {tp: records[0].offset for tp, (records, _) in arrived.items() if records}
        decoded: list[_DecodedRecord] = []
        for tp in first_offsets:
            async for chunk in yielding_chunks(arrived[tp].records, RECORDS_PER_TURN):
                decoded += await self._read(tp.topic, chunk)
        return _DecodedPoll(first_offsets, decoded)

    async def _read(self, topic: str, records: Sequence[ConsumerRecord]) -> list[_DecodedRecord]:
        """Decode one topic's records. One with no value is left out, unless it is a dead letter."""
        if topic in self._public_topics:
            await self._cluster.framing.learn([record.value for record in records])
        if topic != self._names.dead_letters:  # a node that leaves the graph stays in the archive, for replay
            records = [record for record in records if record.value is not None]
        return [(record, self._decoded(record)) for record in records]

    def _decoded(self, record: ConsumerRecord) -> Record | DeadLetter:
        """What the record holds, or a dead letter if that is unreadable or on the wrong topic."""
        try:
            if record.topic == self._names.journal:
                return internal.decode(record.value, JournalEntry)
            if record.topic == self._names.dead_letters:
                return DeadLetter.read(record.key, record.value, record.headers, record.timestamp)
            decoded = wire.decode_any(record.value, self._framing(record))
            if record.topic != self._topic_of(decoded):
                raise InvalidInput(
                    "wrong-record", f"a {type(decoded).__name__} does not belong on this topic"
                )
        except UnknownFormat as unknown:
            raise unreadable(record, unknown) from None
        except InvalidInput as fault:  # someone else wrote to one of our topics
            return _dead_letter(record, fault.reason, fault.message)
        return decoded

    def _framing(self, record: ConsumerRecord) -> wire.Framing:
        return self._cluster.framing if record.topic in self._public_topics else wire.SINGLE_OBJECT

    def _topic_of(self, decoded: Record) -> str | None:
        """The topic that this record belongs on, or None if it is neither an output nor a bundle."""
        if isinstance(decoded, BundleCopy):
            return self._names.audit
        return self._names.of(decoded) if isinstance(decoded, Output) else None

    def _write(self, waiting: Sequence[_DecodedRecord]) -> list[_DecodedRecord]:
        """Archive these records, and return those left out because their operation was erased.

        A row that the database refuses is found by halving, and a dead letter is stored in its place. The
        first call migrates and pins the archive.
        """
        if not self._opened:
            migrate(self._archive.engine)
            pin_archive(self._archive.engine, self._pins)
            self._opened = True
        try:
            return self._write_whole(waiting)
        except Exception as error:
            if not (waiting and refuses_row(error)):
                raise
            cause = type(getattr(error, "orig", error)).__name__
        half = len(waiting) // 2
        if half:
            return self._write(waiting[:half]) + self._write(waiting[half:])
        record, _ = waiting[0]
        letter = _dead_letter(record, "unstorable", f"the database refused it ({cause})")
        return self._write_whole([(record, letter)])

    def _write_whole(self, waiting: Sequence[_DecodedRecord]) -> list[_DecodedRecord]:
        """Archive these records in one transaction, and return those left out as erased."""
        operation_ids = [getattr(decoded, "operation_id", None) for _, decoded in waiting]
        named = {operation_id for operation_id in operation_ids if operation_id}
        left_out = []
        with self._archive.engine.begin() as connection:
            erased = erased_among(connection, named)
            batch = Batch()
            for operation_id, (record, decoded) in zip(operation_ids, waiting, strict=True):
                if operation_id in erased:
                    left_out.append((record, decoded))
                elif isinstance(decoded, JournalEntry):
                    batch.add_entry(record.offset, decoded, record.value)
                else:
                    self._add(batch, record, decoded)
            batch.write(connection)
        return left_out

    def _add(self, batch: Batch, record: ConsumerRecord, decoded: Record | DeadLetter) -> None:
        """Add anything but a journal entry to the batch, with its own bytes if they are single-object."""
        payload = record.value if self._framing(record) is wire.SINGLE_OBJECT else None
        if isinstance(decoded, GraphNode):
            batch.add_node(record.offset, decoded, payload)
        elif isinstance(decoded, BundleCopy):
            batch.add_bundle(decoded)
        elif isinstance(decoded, DeadLetter):
            batch.add_dead_letter(decoded)
        elif isinstance(decoded, Output):
            batch.add_output(decoded, payload)


def _dead_letter(record: ConsumerRecord, reason: str, message: str) -> DeadLetter:
    """Count a record that the sink refuses, and return its dead letter.

    It goes straight to the archive, stamped by us: the sender's timestamp may be what was refused.
    """
    metrics.REJECTS.labels(reason).inc()
    return DeadLetter(
        topic=record.topic,
        partition=record.partition,
        source_offset=record.offset,
        failed_at=wall_clock(),
        reason=reason,
        message=message,
        key=record.key,
        value=record.value,
    )
