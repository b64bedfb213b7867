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
from ...feeds.stream import Timed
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
    events: Counter[str] = field(default_factory=Counter)
    closed: set[str] = field(default_factory=set)

    def add(self, event: RiskEvent | AlertEvent) -> None:
        if isinstance(event, AlertEvent):
            self.events["alerts"] += event.state is AlertState.RAISED
        else:
            self.events[topic_of(event.outcome)] += event.probability is not None
            if event.trigger is Trigger.CLOSED:
                self.closed.add(event.operation_id)


class Demo:
    def __init__(self, operations: int, seed: int, speed: float, folder: Path, port: int | None) -> None:
        suite = Suite(operations, seed, theatres=max(8, operations // 25))
        # Far enough back that the 30-day outcomes are known, which lets the archive be evaluated.
        length = suite.ends_at() - suite.start
        self._suite = replace(
            suite, start=(wall_clock() - length) // DAY * DAY - 60 * DAY + suite.start % DAY
        )
        self._speed, self._file, self._port = speed, folder / "archive.db", port
        self._scoring = Scoring([Bundle.read(name) for name in BUNDLES])
        self._time = 0
        """Simulated. It stands in for the wall clock everywhere."""
        self._tally = DemoCounts()
        if self._file.exists():
            raise InvalidInput("bad-setting", f"{self._file} exists: give the demo an empty --dir")
        folder.mkdir(parents=True, exist_ok=True)

    def now(self) -> int:
        return self._time

    async def run(self, console: Console, interrupted: asyncio.Event) -> None:
        url = URL.create("sqlite", database=str(self._file)).render_as_string()
        archive, stop = Archive.open(url, create=True), asyncio.Event()
        async with AsyncExitStack() as stack:
            stack.callback(archive.engine.dispose)
            cluster = stack.enter_context(embedded_cluster())
            heading = "Simulated patients. Research software, not a medical device."
            if self._port is not None:
                from ..board import serve_board

                board = serve_board(cluster, archive, "127.0.0.1", self._port, now=self.now)
                console.print(f"The board is at {await stack.enter_async_context(board)}", highlight=False)
            table = LiveTable(self.now)
            async with asyncio.TaskGroup() as group:
                worker = Worker(cluster, secrets.token_bytes(32), self._scoring, archive, self.now)
                group.create_task(worker.run(stop))
                with Live(Group(Text(heading, "dim"), table), console=console, transient=True):
                    watching = group.create_task(self._watch(cluster, table))
                    ends = (
                        group.create_task(self._play(cluster, lambda: worker.agents)),
                        group.create_task(interrupted.wait()),
                    )
                    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                for task in (watching, *ends):
                    task.cancel()
                stop.set()
            console.print(self._summary(url), highlight=False, markup=False, soft_wrap=True)
            if self._port is not None and console.is_terminal and not interrupted.is_set():
                console.print("The board stays up, with the archived operations, until Ctrl-C.")
                await interrupted.wait()

    async def _watch(self, cluster: Cluster, table: LiveTable) -> None:
        async with subscribe(cluster, RiskEvent, AlertEvent, since=0, now=self.now) as deliveries:
            async for delivery in deliveries:
                table.update(delivery.event)
                self._tally.add(delivery.event)

    async def _play(self, cluster: Cluster, agents: Callable[[], Sequence[Agent]]) -> None:
        ends_at, origin, began_s = self._suite.ends_at(), self._suite.start + HEAD_START, None
        async with Publisher.open(cluster) as publisher, reader(cluster) as consumer:

            async def caught_up() -> None:
                for role in cluster.topics.read_by():
                    await _caught_up(consumer, agents, role)

            async def close_all() -> None:
                await caught_up()
                while len(self._tally.closed) < self._suite.operations:
                    self._time += self._scoring.settings.close_after_s * SECOND
                    await asyncio.sleep(0.5)

            unread = 0
            # The embedded broker hands over one produced batch for each fetch, so they are few and large.
            for _, group in groupby(self._suite.stream(wall_clock()), partial(self._turn, ends_at)):
                batch = list(group)
                first, last = batch[0].known_at, batch[-1].known_at
                if first > ends_at:
                    await close_all()
                    first = last
                elif unread > MAX_UNREAD_RECORDS or (last > origin and self._speed < inf):
                    unread = 0
                    await caught_up()
                    began_s = began_s or time.monotonic()
                    await asyncio.sleep(began_s + (last - origin) / self._speed / SECOND - time.monotonic())
                # The clock must neither trail the records by much nor pass a time that is still unsent.
                self._time = max(self._time, first)
                await publisher.deliver(input_message(cluster, record) for _, record in batch)
                self._time, unread = max(self._time, last), unread + len(batch)
            await close_all()
            await caught_up()

    def _turn(self, ends_at: int, timed: Timed) -> int:
        """Records of one turn are sent together: about half a second's worth, or all of the follow-up."""
        span = min(max(self._speed * SECOND / 2, SECOND), MAX_CLOCK_LEAD - MINUTE)
        return int(timed.known_at // span) if timed.known_at <= ends_at else -1

    def _summary(self, url: str) -> str:
        events = self._tally.events
        return (
            f"{len(self._tally.closed)} simulated operations finished: {events['pain_risk']} pain scores, "
            f"{events['surgical_risk']} surgical scores, {events['alerts']} alerts.\n"
            f"Check them with: periop replay --verify --database {url}"
        )


async def _caught_up(consumer: AIOKafkaConsumer, agents: Callable[[], Sequence[Agent]], role: str) -> None:
    while not (agent := next((a for a in agents() if a.stage.role == role and a.positions), None)):
        await asyncio.sleep(0.05)
    ends = await consumer.end_offsets(list(agent.positions))
    while any(agent.positions.get(tp, -1) < end for tp, end in ends.items()):
        await asyncio.sleep(0.02)
