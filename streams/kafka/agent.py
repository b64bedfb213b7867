"""The Faust agent that runs a stage: one poll at a time, with no gaps, committing only what is durable."""

import asyncio
import logging
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from aiokafka import ConsumerRecord, TopicPartition

from ...schemas.dead_letters import DeadLetter
from ...schemas.formats import UnknownFormat
from ...schemas.record import SECOND, InvalidInput, Record
from ..publisher import Message, Publisher
from . import metrics
from .changelog import Changelog
from .cluster import Cluster
from .hooks.faust_app import App, Fetch, Poll

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Record)
T = TypeVar("T")

COMMIT_EVERY_S = 0.5


class Arrived(NamedTuple):
    """The next records of one partition, which may be none."""

    records: list[ConsumerRecord]
    behind: bool
    """The broker has more, or has not yet said."""


def read_own(record: ConsumerRecord, kind: type[R], decode: Callable[[bytes, type[R]], R]) -> R | None:
    """Decode a record of one of periop's own topics.

    It is None if someone else wrote it there, which the sink makes a dead letter. A format that this periop
    does not know stops the worker.
    """
    try:
        return decode(record.value or b"", kind)
    except UnknownFormat as unknown:
        raise unreadable(record, unknown) from None
    except InvalidInput:
        return None


def unreadable(record: ConsumerRecord, unknown: UnknownFormat) -> UnknownFormat:
    """The error that stops a worker at a record of an unknown format, and says where it is."""
    where = f"{record.topic} partition {record.partition} offset {record.offset}"
    return UnknownFormat(f"cannot read {where}, which only another version of periop can: {unknown}")


async def yielding_chunks(items: Sequence[T], size: int) -> AsyncIterator[Sequence[T]]:
    """Long work in pieces, between which heartbeats and the other stages get their turn.

    A heartbeat takes about four turns, so a piece must stay well under a second.
    """
    for first in range(0, len(items), size):
        if first:
            await asyncio.sleep(0)
        yield items[first : first + size]


class Stage(Protocol):
    role: str
    topics: Collection[str]

    async def assigned(self, partitions: Collection[TopicPartition]) -> None:
        """Start afresh on these partitions, from their committed offsets."""

    async def handle(self, arrived: dict[TopicPartition, Arrived]) -> None:
        """Called a few times a second even when nothing arrives. Any exception stops the worker."""

    async def flush(self) -> None:
        """Make durable whatever is cheaper to keep than to redo: the partitions are about to go."""

    def unfinished(self) -> dict[TopicPartition, int]:
        """For each partition that has any, the first record that a crash now would lose."""

    def full(self) -> Collection[TopicPartition]:
        """Partitions to stop fetching for now."""


@runtime_checkable
class Stateful(Protocol):
    """A stage that recovers its state from a changelog, in `assigned`."""

    changelog: Changelog

    async def flaw_in_rebuilding(self) -> str | None:
        """Why reading its topic again from the very start would not give the state that was lost."""


class Agent:
    def __init__(self, cluster: Cluster, stage: Stage, publisher: Publisher) -> None:
        self.stage, self._cluster, self._publisher = stage, cluster, publisher
        self.positions: dict[TopicPartition, int] = {}
        """The next offset to hand to the stage, for each partition that it has."""
        self.committed: dict[TopicPartition, int] = {}
        self.ready = False
        self.stepped_at_s = time.monotonic()
        self.accept_lost_state = False
        self._app = App(cluster, stage.role, loop=asyncio.get_running_loop())
        self._lock = asyncio.Lock()
        self._to_assign: set[TopicPartition] | None = None
        self._commit_due = 0.0
        self._failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self, stop: asyncio.Event) -> None:
        """Until `stop` is set, then hand the partitions over. Raises whatever the stage raised."""
        app = self._app
        app.agent(app.polls(self.stage.topics), name=self.stage.role)(self._consume)
        app.on_partitions_revoked.connect(self._revoked)
        app.on_partitions_assigned.connect(self._assigned)
        starting, stopping = asyncio.create_task(app.start()), asyncio.create_task(stop.wait())
        try:
            while not stop.is_set():
                await asyncio.wait([stopping], timeout=0.2)
                for outcome in (self._failed, starting):
                    if outcome.done():
                        outcome.result()
                if app.crash_reason:
                    raise app.crash_reason
            await self._release()
        finally:
            self.ready, self.positions = False, {}
            stopping.cancel()
            await app.stop()
            starting.cancel()

    async def still_owner(self) -> bool:
        """Ask the group. A worker that was paused may have lost its partitions without knowing."""
        return await self._app.commit_offsets(self.committed)

    def dead_letter(
        self, tp: TopicPartition, offset: int, reason: str, message: str, key: bytes | None = None
    ) -> Message:
        """A lasting report of records that the stage will never handle."""
        key = key or tp.topic.encode()  # a record needs a key or a value
        letter = DeadLetter(tp.topic, tp.partition, offset, 0, reason, message, key, None)
        return Message(self._cluster.topics.dead_letters, key, None, headers=letter.headers(self.stage.role))

    async def _assigned(self, _: Any, /, *assigned: Any, **__: Any) -> None:
        (partitions,) = assigned
        self._to_assign = {TopicPartition(*tp) for tp in partitions}
        self.ready = not partitions  # a spare worker has nothing to recover

    async def _revoked(self, *_: Any, **__: Any) -> None:
        try:
            await self._release()
        except Exception as error:
            self._fail(error)

    async def _release(self) -> None:
        async with self._lock:
            self.ready, self._to_assign = False, None
            if self.positions and not self._failed.done():
                await self.stage.flush()
                await self._commit()
            self.positions, self._app.paused, self.stepped_at_s = {}, frozenset(), time.monotonic()
            await self.stage.assigned(())

    async def _consume(self, polls: AsyncIterable[Poll]) -> None:
        async for poll in polls:
            async with self._lock:
                try:
                    if not self._failed.done():
                        await self._step(poll)
                except Exception as error:  # Faust would restart the agent and carry on past the records
                    self._fail(error)
            self._app.done_with(poll)

    def _fail(self, error: Exception) -> None:
        if not self._failed.done():
            self._failed.set_exception(error)

    async def _step(self, poll: Poll) -> None:
        if self._to_assign is not None:
            partitions, self._to_assign = self._to_assign, None
            await self._take_over(partitions)
        if not self.positions:
            return
        arrived, positions = {}, {}
        for tp, position in self.positions.items():
            fetch = poll.get(tp, Fetch([], None, None, None))
            records, positions[tp] = await self._next_records(tp, position, fetch)
            arrived[tp] = Arrived(records, fetch.highwater is None or positions[tp] < fetch.highwater)
        await self.stage.handle(arrived)
        self.positions, self.stepped_at_s = positions, time.monotonic()
        for tp, (records, _) in arrived.items():
            if records:
                metrics.RECORDS.labels(self.stage.role, tp.topic).inc(len(records))
                metrics.LAST_RECORD.labels(self.stage.role, tp.topic).set(records[-1].timestamp / SECOND)
        self._app.paused = frozenset(self.stage.full())
        if time.monotonic() >= self._commit_due:
            await self._commit()

    async def _take_over(self, partitions: set[TopicPartition]) -> None:
        began_s, stage = time.monotonic(), self.stage
        # With no commit it is 0, not the oldest record, so that whatever has expired unread is reported.
        self.committed = {tp: await self._app.kafka("committed", tp) or 0 for tp in partitions}
        await stage.assigned(partitions)
        if isinstance(stage, Stateful) and not await self._rebuild_if_lost(stage):
            self._to_assign = self._to_assign or partitions
            return
        self.positions, self.ready, self.stepped_at_s = dict(self.committed), True, time.monotonic()
        metrics.RECOVERY.labels(stage.role).set(took_s := self.stepped_at_s - began_s)
        log.info("the %s took over %d partitions in %.1f s", stage.role, len(partitions), took_s)

    async def _rebuild_if_lost(self, stage: Stateful) -> bool:
        """Go back to the start of any partition whose state is lost. False if the group has moved on."""
        changelog, committed = stage.changelog, self.committed.items()
        lost = [tp for tp, offset in committed if offset and tp.partition in changelog.unstamped]
        # A rebuild that another worker began must be finished as it was begun.
        begun = [tp for tp, offset in committed if offset < changelog.rebuilt_at.get(tp.partition, 0)]
        earliest = await self._app.kafka("beginning_offsets", lost) if lost else {}
        loss, ends = f"{changelog.topic} has lost the {self.stage.role}'s state", {}
        if (lost or begun) and not self.accept_lost_state:
            flaw = "its start has expired" if any(earliest.values()) else await stage.flaw_in_rebuilding()
            if flaw:
                raise InvalidInput(
                    "lost-state",
                    f"{loss}, and {(lost or begun)[0].topic} cannot rebuild it exactly, because {flaw}: "
                    "to go on with what can be rebuilt, run with --accept-lost-state until it has caught up",
                )
        if lost:
            ends = await self._app.kafka("end_offsets", lost)
            if not await self._app.commit_offsets(earliest):
                return False
            log.warning("%s: rebuilding it from %s, which repeats its events", loss, lost[0].topic)
            self.committed |= earliest
        await changelog.stamp({tp.partition: end for tp, end in ends.items()})
        return True

    async def _next_records(
        self, tp: TopicPartition, position: int, fetch: Fetch
    ) -> tuple[list[ConsumerRecord], int]:
        """Faust may drop or repeat a poll around a rebalance, so each is checked against our own position."""
        records, start = fetch.records, fetch.start or 0
        if fetch.end is None:
            return [], position
        if fetch.highwater is not None and fetch.highwater < position:
            await self._refuse_if_truncated(tp, position)
        if max(start, records[0].offset if records else fetch.end) > position:
            earliest = (await self._app.kafka("beginning_offsets", [tp]))[tp]
            if earliest > position:
                cause = f"offsets {position} to {earliest - 1} expired before the {self.stage.role} read them"
                await self._publisher.deliver([self.dead_letter(tp, position, "expired", cause)])
                log.error("%s partition %d: %s", *tp, cause)
                position = earliest
            if fetch.start is None or start > position:  # otherwise the gap is in the log itself
                if not self._app.rebalancing:
                    await self._app.kafka("seek", tp, position)
                return [], position
        if records and records[0].offset < position:
            records = [record for record in records if record.offset >= position]
        return records, max(position, fetch.end)

    async def _refuse_if_truncated(self, tp: TopicPartition, position: int) -> None:
        """New records would reuse offsets that count as handled, and so be skipped."""
        if (end := (await self._app.kafka("end_offsets", [tp]))[tp]) < position:
            cause = f"ends at offset {end}, but the {self.stage.role} had read to {position}"
            await self._publisher.deliver([self.dead_letter(tp, end, "log-truncated", f"the log {cause}")])
            where = f"{tp.topic} partition {tp.partition}"
            raise InvalidInput(
                "log-truncated", f"{where} {cause}: Kafka has lost records (see docs/guarantees.md)"
            )

    async def _commit(self) -> None:
        self._commit_due = time.monotonic() + COMMIT_EVERY_S
        durable = self.positions | self.stage.unfinished()
        moved = {tp: offset for tp, offset in durable.items() if offset != self.committed.get(tp)}
        if moved and await self._app.commit_offsets(moved):
            self.committed |= moved
