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
    """One step of the pipeline, as its `Agent` sees it.

    The agent does the polling and committing. The stage handles records, and says which are not yet durable.
    """

    role: str
    topics: Collection[str]

    async def assigned(self, partitions: Collection[TopicPartition]) -> None:
        """Start afresh on these partitions, from their committed offsets."""

    async def handle(self, arrived: dict[TopicPartition, Arrived]) -> None:
        """Process one poll. Any exception stops the worker.

        It is called a few times a second even when nothing arrives.
        """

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
        """Why reading its topic again from the very start would not give the state that was lost.

        It is None if it would.
        """


class Agent:
    """Runs one stage as a member of that stage's consumer group.

    It hands the stage each partition's records in order, and commits no further than the first that the stage
    has not finished. Polls and rebalances share a lock, so the stage never sees both at once.
    """

    def __init__(self, cluster: Cluster, stage: Stage, publisher: Publisher) -> None:
        self.stage = stage
        self._cluster = cluster
        self._publisher = publisher
        self.positions: dict[TopicPartition, int] = {}
        """The next offset to hand to the stage, for each partition that it has."""
        self.committed: dict[TopicPartition, int] = {}
        self.ready = False
        self.stepped_at_s = time.monotonic()
        self.accept_lost_state = False
        self._app = App(cluster, stage.role, loop=asyncio.get_running_loop())
        self._lock = asyncio.Lock()
        self._to_assign: set[TopicPartition] | None = None
        self._commit_due_s = 0.0
        self._failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self, stop: asyncio.Event) -> None:
        """Consume until `stop` is set, then hand the partitions over. Raises whatever the stage raised."""
        app = self._app
        app.agent(app.polls(self.stage.topics), name=self.stage.role)(self._consume)
        app.on_partitions_revoked.connect(self._revoked)
        app.on_partitions_assigned.connect(self._assigned)
        starting = asyncio.create_task(app.start())
        stopping = asyncio.create_task(stop.wait())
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
            self.ready = False
            self.positions = {}
            stopping.cancel()
            await app.stop()
            starting.cancel()

    async def still_owner(self) -> bool:
        """Whether the group still counts the partitions as ours, found by committing the same offsets again.

        A worker that was paused may have lost its partitions without knowing.
        """
        return await self._app.commit_offsets(self.committed)

    def dead_letter(
        self, tp: TopicPartition, offset: int, reason: str, message: str, key: bytes | None = None
    ) -> Message:
        """A lasting report of records that the stage will never handle."""
        key = key or tp.topic.encode()  # a record needs a key or a value
        letter = DeadLetter(
            topic=tp.topic,
            partition=tp.partition,
            source_offset=offset,
            failed_at=0,
            reason=reason,
            message=message,
            key=key,
            value=None,
        )
        return Message(self._cluster.topics.dead_letters, key, None, headers=letter.headers(self.stage.role))

    async def _assigned(self, _: Any, /, *assigned: Any, **__: Any) -> None:
        """Note the partitions that a rebalance gave us. The next step takes them over."""
        (partitions,) = assigned
        self._to_assign = {TopicPartition(*tp) for tp in partitions}
        self.ready = not partitions  # a spare worker has nothing to recover

    async def _revoked(self, *_: Any, **__: Any) -> None:
        try:
            await self._release()
        except Exception as error:
            self._fail(error)

    async def _release(self) -> None:
        """Give up the partitions, first flushing and committing the stage's work unless it has failed."""
        async with self._lock:
            self.ready = False
            self._to_assign = None
            if self.positions and not self._failed.done():
                await self.stage.flush()
                await self._commit()
            self.positions = {}
            self._app.paused = frozenset()
            self.stepped_at_s = time.monotonic()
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
        """Keep the first error, for `run` to raise."""
        if not self._failed.done():
            self._failed.set_exception(error)

    async def _step(self, poll: Poll) -> None:
        """Hand one poll to the stage, after taking over any new partitions, and commit if that is due."""
        if self._to_assign is not None:
            partitions = self._to_assign
            self._to_assign = None
            await self._take_over(partitions)
        if not self.positions:
            return
        arrived = {}
        positions = {}
        for tp, position in self.positions.items():
            fetch = poll.get(tp, Fetch([], None, None, None))
            records, next_position = await self._next_records(tp, position, fetch)
            positions[tp] = next_position
            behind = fetch.highwater is None or next_position < fetch.highwater
            arrived[tp] = Arrived(records, behind)
        await self.stage.handle(arrived)
        self.positions = positions
        self.stepped_at_s = time.monotonic()
        self._measure(arrived)
        self._app.paused = frozenset(self.stage.full())
        if time.monotonic() >= self._commit_due_s:
            await self._commit()

    def _measure(self, arrived: dict[TopicPartition, Arrived]) -> None:
        for tp, (records, _) in arrived.items():
            if records:
                metrics.RECORDS.labels(self.stage.role, tp.topic).inc(len(records))
                metrics.LAST_RECORD.labels(self.stage.role, tp.topic).set(records[-1].timestamp / SECOND)

    async def _take_over(self, partitions: set[TopicPartition]) -> None:
        """Have the stage recover these partitions, and go on from their committed offsets."""
        began_s = time.monotonic()
        stage = self.stage
        # With no commit it is 0, not the oldest record, so that whatever has expired unread is reported.
        self.committed = {tp: await self._app.kafka("committed", tp) or 0 for tp in partitions}
        await stage.assigned(partitions)
        if isinstance(stage, Stateful) and not await self._rebuild_if_lost(stage):
            self._to_assign = self._to_assign or partitions
            return
        self.positions = dict(self.committed)
        self.ready = True
        self.stepped_at_s = time.monotonic()
        took_s = self.stepped_at_s - began_s
        metrics.RECOVERY.labels(stage.role).set(took_s)
        log.info("the %s took over %d partitions in %.1f s", stage.role, len(partitions), took_s)

    async def _rebuild_if_lost(self, stage: Stateful) -> bool:
        """Go back to the start of any partition whose state is lost. False if the group has moved on."""
        changelog = stage.changelog
        committed = self.committed.items()
        lost = [tp for tp, offset in committed if offset and tp.partition in changelog.unstamped]
        # A rebuild that another worker began must be finished as it was begun.
        begun = [tp for tp, offset in committed if offset < changelog.rebuilt_at.get(tp.partition, 0)]
        earliest = await self._app.kafka("beginning_offsets", lost) if lost else {}
        loss = f"{changelog.topic} has lost the {self.stage.role}'s state"
        if (lost or begun) and not self.accept_lost_state:
            flaw = "its start has expired" if any(earliest.values()) else await stage.flaw_in_rebuilding()
            if flaw:
                raise InvalidInput(
                    "lost-state",
                    f"{loss}, and {(lost or begun)[0].topic} cannot rebuild it exactly, because {flaw}: "
                    "to go on with what can be rebuilt, run with --accept-lost-state until it has caught up",
                )
        ends = {}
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
        """The fetch's records from `position` on, and the position after them.

        Faust may drop or repeat a poll around a rebalance, so each is checked against our own position.
        """
        records = fetch.records
        start = fetch.start or 0
        if fetch.end is None:
            return [], position
        if fetch.highwater is not None and fetch.highwater < position:
            await self._refuse_if_truncated(tp, position)
        first_offset = records[0].offset if records else fetch.end
        if max(start, first_offset) > position:
            position = await self._skip_expired(tp, position)
            if fetch.start is None or start > position:  # otherwise the gap is in the log itself
                if not self._app.rebalancing:
                    await self._app.kafka("seek", tp, position)
                return [], position
        if records and records[0].offset < position:
            records = [record for record in records if record.offset >= position]
        return records, max(position, fetch.end)

    async def _skip_expired(self, tp: TopicPartition, position: int) -> int:
        """The first offset from `position` on that has not expired. Any that have are a dead letter."""
        earliest: int = (await self._app.kafka("beginning_offsets", [tp]))[tp]
        if earliest <= position:
            return position
        cause = f"offsets {position} to {earliest - 1} expired before the {self.stage.role} read them"
        await self._publisher.deliver([self.dead_letter(tp, position, "expired", cause)])
        log.error("%s partition %d: %s", tp.topic, tp.partition, cause)
        return earliest

    async def _refuse_if_truncated(self, tp: TopicPartition, position: int) -> None:
        """Stop the worker if the partition now ends before `position`.

        New records would reuse offsets that count as handled, and so be skipped.
        """
        end = (await self._app.kafka("end_offsets", [tp]))[tp]
        if end < position:
            cause = f"ends at offset {end}, but the {self.stage.role} had read to {position}"
            await self._publisher.deliver([self.dead_letter(tp, end, "log-truncated", f"the log {cause}")])
            where = f"{tp.topic} partition {tp.partition}"
            raise InvalidInput(
                "log-truncated", f"{where} {cause}: Kafka has lost records (see docs/guarantees.md)"
            )

    async def _commit(self) -> None:
        """Commit each partition up to its first unfinished record, or else up to its position."""
        self._commit_due_s = time.monotonic() + COMMIT_EVERY_S
        durable = self.positions | self.stage.unfinished()
        moved = {tp: offset for tp, offset in durable.items() if offset != self.committed.get(tp)}
        if moved and await self._app.commit_offsets(moved):
            self.committed |= moved
