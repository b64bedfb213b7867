"""Simulated operations through the real agents, on the embedded broker and SQLite."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from math import inf
from pathlib import Path

from aiokafka import AIOKafkaConsumer
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text
from sqlalchemy import URL

from ...feeds.simulator import Suite
from ...feeds.stream import TimedRecord
from ...models.bundle import Bundle
from ...schemas.checks import MAX_CLOCK_LEAD
from ...schemas.outcomes import topic_of
from ...schemas.outputs import AlertEvent, AlertState, RiskEvent, Trigger
from ...schemas.record import DAY, MINUTE, SECOND, InvalidInput
from ...storage.archive import Archive
from ...streams.client import subscribe
from ...streams.kafka.admin import reader
from ...streams.kafka.agent import Agent
from ...streams.kafka.cluster import Cluster
from ...streams.kafka.wall_clock import wall_clock
from ...streams.publisher import Publisher, input_message
from ...streams.worker import Scoring, Worker
from ..display.live_table import LiveTable
from .embedded import embedded_cluster

BUNDLES = ("shipped:pain", "shipped:death-30d")
HEAD_START = 40 * MINUTE
"""Played at full speed, so that the first screen shows operations under way."""
MAX_UNREAD_RECORDS = 15_000
"""Sent before waiting for the workers: far less than the embedded broker keeps."""


@dataclass
class DemoCounts:
    """What the demo has seen published: how many scores and alerts, and which operations have closed."""

    events: Counter[str] = field(default_factory=Counter)
    closed: set[str] = field(default_factory=set)

    def add(self, event: RiskEvent | AlertEvent) -> None:
        """Count an alert when it is raised, and a score if it has a probability."""
        if isinstance(event, AlertEvent):
            if event.state is AlertState.RAISED:
                self.events["alerts"] += 1
        else:
            if event.probability is not None:
                self.events[topic_of(event.outcome)] += 1
            if event.trigger is Trigger.CLOSED:
                self.closed.add(event.operation_id)


class Demo:
    """One run of `periop demo`, with its archive in `folder`. With no `port`, it serves no board."""

    def __init__(self, operations: int, seed: int, speed: float, folder: Path, port: int | None) -> None:
        suite = Suite(operations, seed, theatres=max(8, operations // 25))
        # Far enough back that the 30-day outcomes are known, which lets the archive be evaluated.
        length = suite.ends_at() - suite.start
        first_day = (wall_clock() - length) // DAY * DAY - 60 * DAY
        time_of_day = suite.start % DAY
        self._suite = replace(suite, start=first_day + time_of_day)
        self._speed = speed
        self._file = folder / "archive.db"
        self._port = port
        self._scoring = Scoring([Bundle.read(name) for name in BUNDLES])
        self._time = 0
        self._counts = DemoCounts()
        if self._file.exists():
            raise InvalidInput("bad-setting", f"{self._file} exists: give the demo an empty --dir")
        folder.mkdir(parents=True, exist_ok=True)

    def now(self) -> int:
        """The simulated time. It stands in for the wall clock everywhere."""
        return self._time

    async def run(self, console: Console, interrupted: asyncio.Event) -> None:
        """Start the broker and the board, score the suite, and print a summary.

        On a terminal, the board then stays up until `interrupted` is set.
        """
        url = URL.create("sqlite", database=str(self._file)).render_as_string()
        archive = Archive.open(url, create=True)
        async with AsyncExitStack() as stack:
            stack.callback(archive.engine.dispose)
            cluster = stack.enter_context(embedded_cluster())
            if self._port is not None:
                from ..board import serve_board

                board = serve_board(cluster, archive, "127.0.0.1", self._port, now=self.now)
                board_url = await stack.enter_async_context(board)
                console.print(f"The board is at {board_url}", highlight=False)
            await self._score_suite(cluster, archive, console, interrupted)
            console.print(self._summary(url), highlight=False, markup=False, soft_wrap=True)
            if self._port is not None and console.is_terminal and not interrupted.is_set():
                console.print("The board stays up, with the archived operations, until Ctrl-C.")
                await interrupted.wait()

    async def _score_suite(
        self, cluster: Cluster, archive: Archive, console: Console, interrupted: asyncio.Event
    ) -> None:
        """Run a worker and show its scores, until the suite has been played or `interrupted` is set."""
        heading = "Simulated patients. Research software, not a medical device."
        table = LiveTable(self.now)
        stop = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            worker = Worker(
                cluster=cluster,
                key=secrets.token_bytes(32),
                scoring=self._scoring,
                archive=archive,
                now=self.now,
            )
            group.create_task(worker.run(stop))
            with Live(Group(Text(heading, "dim"), table), console=console, transient=True):
                watching = group.create_task(self._watch(cluster, table))
                playing = group.create_task(self._play(cluster, lambda: worker.agents))
                waiting = group.create_task(interrupted.wait())
                await asyncio.wait([playing, waiting], return_when=asyncio.FIRST_COMPLETED)
            for task in (watching, playing, waiting):
                task.cancel()
            stop.set()

    async def _watch(self, cluster: Cluster, table: LiveTable) -> None:
        """Hand every score and alert to the table and to the counts."""
        async with subscribe(cluster, RiskEvent, AlertEvent, since=0, now=self.now) as deliveries:
            async for delivery in deliveries:
                table.update(delivery.event)
                self._counts.add(delivery.event)

    async def _play(self, cluster: Cluster, agents: Callable[[], Sequence[Agent]]) -> None:
        """Publish the suite's records at the demo's speed, and move the simulated clock along with them.

        The follow-up, which is all that becomes known after the last operation, is sent once all have closed.
        """
        ends_at = self._suite.ends_at()
        paced_from = self._suite.start + HEAD_START
        pacing_began_s = None
        async with Publisher.open(cluster) as publisher, reader(cluster) as consumer:

            async def wait_for_workers() -> None:
                for role in cluster.topics.read_by():
                    await _wait_for_stage(consumer, agents, role)

            async def close_all() -> None:
                await wait_for_workers()
                while len(self._counts.closed) < self._suite.operations:
                    self._time += self._scoring.settings.close_after_s * SECOND
                    await asyncio.sleep(0.5)

            unread = 0
            # The embedded broker hands over one produced batch for each fetch, so they are few and large.
            for _, group in groupby(self._suite.stream(wall_clock()), partial(self._batch_number, ends_at)):
                batch = list(group)
                first = batch[0].known_at
                last = batch[-1].known_at
                paced = last > paced_from and self._speed < inf
                if first > ends_at:
                    await close_all()
                    first = last
                elif unread > MAX_UNREAD_RECORDS or paced:
                    unread = 0
                    await wait_for_workers()
                    pacing_began_s = pacing_began_s or time.monotonic()
                    due_s = pacing_began_s + (last - paced_from) / self._speed / SECOND
                    await asyncio.sleep(due_s - time.monotonic())
                # The clock must neither trail the records by much nor pass a time that is still unsent.
                self._time = max(self._time, first)
                await publisher.deliver(input_message(cluster, record) for _, record in batch)
                self._time = max(self._time, last)
                unread += len(batch)
            await close_all()
            await wait_for_workers()

    def _batch_number(self, ends_at: int, timed: TimedRecord) -> int:
        """Which batch a record is sent in. One holds about half a second's worth, or all of the follow-up."""
        span = min(max(self._speed * SECOND / 2, SECOND), MAX_CLOCK_LEAD - MINUTE)
        return int(timed.known_at // span) if timed.known_at <= ends_at else -1

    def _summary(self, url: str) -> str:
        events = self._counts.events
        return (
            f"{len(self._counts.closed)} simulated operations finished: {events['pain_risk']} pain scores, "
            f"{events['surgical_risk']} surgical scores, {events['alerts']} alerts.\n"
            f"Check them with: periop replay --verify --database {url}"
        )


async def _wait_for_stage(
    consumer: AIOKafkaConsumer, agents: Callable[[], Sequence[Agent]], role: str
) -> None:
    """Wait until this role's agent has its partitions, and has read all that they hold by then."""
    while True:
        agent = next((agent for agent in agents() if agent.stage.role == role and agent.positions), None)
        if agent:
            break
        await asyncio.sleep(0.05)
    ends = await consumer.end_offsets(list(agent.positions))
    while any(agent.positions.get(partition, -1) < end for partition, end in ends.items()):
        await asyncio.sleep(0.02)
