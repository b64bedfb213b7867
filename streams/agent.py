"""The Faust agent that runs a stage: one poll at a time, with no gaps, committing only what is durable."""

import asyncio
import logging
import time
from collections.abc import AsyncIterable, Collection
from typing import Any, NamedTuple, Protocol

from aiokafka import ConsumerRecord, TopicPartition

from .cluster import Cluster
from .faust_hooks import App, Fetch, Poll

log = logging.getLogger(__name__)

COMMIT_EVERY_S = 0.5


class Arrived(NamedTuple):
    """The next records of one partition, which may be none."""

    records: list[ConsumerRecord]
    behind: bool
    """The broker has more, or has not yet said."""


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


class Agent:
    def __init__(self, cluster: Cluster, stage: Stage) -> None:
        self.stage = stage
        self.positions: dict[TopicPartition, int] = {}
        """The next offset to hand to the stage, for each partition that it has."""
        self.highwaters: dict[TopicPartition, int] = {}
        self.ready = False
        self._app = App(cluster, stage.role, loop=asyncio.get_running_loop())
        self._lock = asyncio.Lock()
        self._to_assign: set[TopicPartition] | None = None
        self._committed: dict[TopicPartition, int] = {}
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

    async def _assigned(self, _: Any, *assigned: Any, **__: Any) -> None:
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
            self.positions, self.highwaters, self._app.paused = {}, {}, frozenset()
            await self.stage.assigned(())

    async def _consume(self, polls: AsyncIterable[Poll]) -> None:
        async for poll in polls:
            async with self._lock:
                try:
                    if not self._failed.done():
                        await self._step(poll)
                except Exception as error:  # Faust would restart the agent and carry on past the records
                    self._fail(error)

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
            if fetch.highwater is not None:
                self.highwaters[tp] = fetch.highwater
            arrived[tp] = Arrived(records, fetch.highwater is None or positions[tp] < fetch.highwater)
        await self.stage.handle(arrived)
        self.positions = positions
        self._app.paused = frozenset(self.stage.full())
        if time.monotonic() >= self._commit_due:
            await self._commit()

    async def _take_over(self, partitions: set[TopicPartition]) -> None:
        committed = {tp: await self._app.kafka("committed", tp) for tp in partitions}
        earliest = await self._app.kafka("beginning_offsets", list(partitions)) if partitions else {}
        await self.stage.assigned(partitions)
        self.positions = {tp: earliest[tp] if offset is None else offset for tp, offset in committed.items()}
        self._committed, self.ready = committed, True

    async def _next_records(
        self, tp: TopicPartition, position: int, fetch: Fetch
    ) -> tuple[list[ConsumerRecord], int]:
        """Faust may drop or repeat a poll around a rebalance, so each is checked against our own position."""
        records, start = fetch.records, fetch.start or 0
        if fetch.end is None:
            return [], position
        if max(start, records[0].offset if records else fetch.end) > position:
            earliest = (await self._app.kafka("beginning_offsets", [tp]))[tp]
            if earliest > position:
                log.error(
                    "records expired before the %s read them: %s partition %d, offsets %d to %d",
                    *(self.stage.role, *tp, position, earliest - 1),
                )
                position = earliest
            if start > position or (fetch.start is None and not records and fetch.end > position):
                if not self._app.rebalancing:
                    await self._app.kafka("seek", tp, position)
                return [], position
        if records and records[0].offset < position:
            records = [record for record in records if record.offset >= position]
        return records, max(position, fetch.end)

    async def _commit(self) -> None:
        self._commit_due = time.monotonic() + COMMIT_EVERY_S
        durable = self.positions | self.stage.unfinished()
        moved = {tp: offset for tp, offset in durable.items() if offset != self._committed.get(tp)}
        if moved and await self._app.commit_offsets(moved):
            self._committed |= moved
