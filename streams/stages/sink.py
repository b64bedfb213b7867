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
from .graph import removal

log = logging.getLogger(__name__)

RETRY_S = 1.0
RECORDS_PER_TURN = 1_000

_Read = tuple[ConsumerRecord, Record | DeadLetter]


class _DecodedPoll(NamedTuple):
    first: dict[TopicPartition, int]
    read: list[_Read]


class Sink:
    role = "sink"

    def __init__(self, cluster: Cluster, publisher: Publisher, archive: Archive, pins: Pins) -> None:
        names = self._names = cluster.topics
        self._public = names.pain_risk, names.surgical_risk, names.alerts
        self.topics: Collection[str] = names.read_by()[self.role]
        self._cluster, self._publisher, self._archive, self._pins = cluster, publisher, archive, pins
        self._opened = False
        self._unwritten: list[_DecodedPoll] = []
        self._writing: asyncio.Task[None] | None = None
        self.away = False
        """The last write failed, and will be tried again."""

    async def assigned(self, partitions: Collection[TopicPartition]) -> None:
        await self._finish_writing()
        self._unwritten = []

    async def handle(self, arrived: dict[TopicPartition, Arrived]) -> None:
        poll = _DecodedPoll({tp: records[0].offset for tp, (records, _) in arrived.items() if records}, [])
        for tp in poll.first:
            async for piece in yielding_chunks(arrived[tp].records, RECORDS_PER_TURN):
                poll.read.extend(await self._read(tp.topic, piece))
        await self._finish_writing()
        if poll.first:
            self._unwritten.append(poll)
        if poll.first and not self.away and any(behind for _, behind in arrived.values()):
            self._writing = asyncio.create_task(self._write_unwritten())  # while the next poll is decoded
        elif self._unwritten or self.away or not self._opened:
            await self.flush()
            if self.away:
                await asyncio.sleep(RETRY_S)

    async def flush(self) -> None:
        await self._finish_writing()
        await self._write_unwritten()

    def unfinished(self) -> dict[TopicPartition, int]:
        return {tp: offset for poll in reversed(self._unwritten) for tp, offset in poll.first.items()}

    def full(self) -> Collection[TopicPartition]:
        return self.unfinished().keys() if self.away else ()

    async def _finish_writing(self) -> None:
        if writing := self._writing:
            self._writing = None
            await writing

    async def _write_unwritten(self) -> None:
        try:
            erased = await asyncio.to_thread(self._write, [r for poll in self._unwritten for r in poll.read])
        except DBAPIError as error:
            if not self.away:
                log.warning("the archive is away, and will catch up: %s", first_line(error))
            self.away = True
            return
        # An operation that was erased while it was open still becomes a node when it closes.
        nodes = (record for record, read in erased if isinstance(read, GraphNode))
        await self._publisher.deliver(removal(self._cluster, record.key) for record in nodes)
        if self.away:
            log.info("the archive is back")
        self._unwritten, self.away = [], False

    async def _read(self, topic: str, records: Sequence[ConsumerRecord]) -> list[_Read]:
        if topic in self._public:
            await self._cluster.framing.learn([record.value for record in records])
        if topic != self._names.dead_letters:  # a node that leaves the graph stays in the archive, for replay
            records = [record for record in records if record.value is not None]
        return [(record, self._decoded(record)) for record in records]

    def _decoded(self, record: ConsumerRecord) -> Record | DeadLetter:
        try:
            if record.topic == self._names.journal:
                return internal.decode(record.value, JournalEntry)
            if record.topic == self._names.dead_letters:
                return DeadLetter.read(record.key, record.value, record.headers, record.timestamp)
            decoded = wire.decode_any(record.value, self._framing(record))
            if record.topic != self._home(decoded):
                raise InvalidInput(
                    "wrong-record", f"a {type(decoded).__name__} does not belong on this topic"
                )
        except UnknownFormat as unknown:
            raise unreadable(record, unknown) from None
        except InvalidInput as fault:  # someone else wrote to one of our topics
            return _dead_letter(record, fault.reason, fault.message)
        return decoded

    def _framing(self, record: ConsumerRecord) -> wire.Framing:
        return self._cluster.framing if record.topic in self._public else wire.SINGLE_OBJECT

    def _home(self, decoded: Record) -> str | None:
        if isinstance(decoded, BundleCopy):
            return self._names.audit
        return self._names.of(decoded) if isinstance(decoded, Output) else None

    def _write(self, waiting: Sequence[_Read]) -> list[_Read]:
        """Returns what was left out because it was erased. A row that is refused is found by halving."""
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
        if half := len(waiting) // 2:
            return self._write(waiting[:half]) + self._write(waiting[half:])
        record, _ = waiting[0]
        letter = _dead_letter(record, "unstorable", f"the database refused it ({cause})")
        return self._write_whole([(record, letter)])

    def _write_whole(self, waiting: Sequence[_Read]) -> list[_Read]:
        names, left_out = [getattr(read, "operation_id", None) for _, read in waiting], []
        with self._archive.engine.begin() as connection:
            erased, batch = erased_among(connection, {name for name in names if name}), Batch()
            for name, (record, read) in zip(names, waiting, strict=True):
                if name in erased:
                    left_out.append((record, read))
                elif isinstance(read, JournalEntry):
                    batch.add_entry(record.offset, read, record.value)
                else:
                    self._add(batch, record, read)
            batch.write(connection)
        return left_out

    def _add(self, batch: Batch, record: ConsumerRecord, read: Record | DeadLetter) -> None:
        payload = record.value if self._framing(record) is wire.SINGLE_OBJECT else None
        if isinstance(read, GraphNode):
            batch.add_node(record.offset, read, payload)
        elif isinstance(read, BundleCopy):
            batch.add_bundle(read)
        elif isinstance(read, DeadLetter):
            batch.add_dead_letter(read)
        elif isinstance(read, Output):
            batch.add_output(read, payload)


def _dead_letter(record: ConsumerRecord, reason: str, message: str) -> DeadLetter:
    """It goes straight to the archive, stamped by us: the sender's timestamp may be what was refused."""
    metrics.REJECTS.labels(reason).inc()
    source = record.topic, record.partition, record.offset
    return DeadLetter(*source, wall_clock(), reason, message, record.key, record.value)
