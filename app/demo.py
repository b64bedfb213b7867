"""Simulated operations through the real agents, on the embedded broker and SQLite."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text
from sqlalchemy import URL

from ..feeds.simulator import Suite
from ..feeds.stream import Timed, paced
from ..models.bundle import Bundle
from ..schemas.outputs import AlertEvent, AlertState, RiskEvent, Trigger
from ..schemas.record import DAY, MINUTE, SECOND, InvalidInput
from ..storage.archive import Archive
from ..streams.admin import lag, reader
from ..streams.client import subscribe, wall_clock
from ..streams.cluster import Cluster
from ..streams.publisher import Publisher, input_message
from ..streams.worker import Scoring, Worker
from .embedded import embedded_cluster
from .live_table import LiveTable

BUNDLES = ("shipped:pain", "shipped:death-30d")
HEAD_START = 40 * MINUTE
"""Played at full speed, so that the first screen shows operations under way."""
MAX_UNREAD_RECORDS = 15_000
"""Sent before waiting for the workers: far less than the embedded broker keeps."""


@dataclass
class Tally:
    events: Counter[str] = field(default_factory=Counter)
    closed: set[str] = field(default_factory=set)

    def add(self, event: RiskEvent | AlertEvent) -> None:
        if isinstance(event, AlertEvent):
            self.events["alerts"] += event.state is AlertState.RAISED
        else:
            self.events[event.outcome] += event.probability is not None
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
        self._tally, self._unread = Tally(), 0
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
                from .board import serve_board

                board = serve_board(cluster, archive, "127.0.0.1", self._port, now=self.now)
                console.print(f"The board is at {await stack.enter_async_context(board)}", highlight=False)
            table = LiveTable(self.now)
            async with asyncio.TaskGroup() as group:
                worker = Worker(cluster, secrets.token_bytes(32), self._scoring, archive, self.now)
                group.create_task(worker.run(stop))
                with Live(Group(Text(heading, "dim"), table), console=console, transient=True):
                    watching = group.create_task(self._watch(cluster, table))
                    ends = group.create_task(self._play(cluster)), group.create_task(interrupted.wait())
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

    async def _play(self, cluster: Cluster) -> None:
        ends_at = self._suite.ends_at()
        async with Publisher.open(cluster) as publisher:
            for follow_up, part in groupby(self._suite.stream(wall_clock()), lambda t: t.known_at > ends_at):
                if follow_up:
                    await self._close(cluster)
                    self._time = wall_clock()
                    await self._send(cluster, publisher, part)
                else:
                    async for batch in paced(part, self._speed, self._suite.start + HEAD_START):
                        await self._send(cluster, publisher, batch)
        await self._close(cluster)

    async def _send(self, cluster: Cluster, publisher: Publisher, records: Iterable[Timed]) -> None:
        for batch in _by_minute(records):
            # The clock must neither trail the records by much nor pass a minute that is still unsent.
            self._time = max(self._time, batch[0].known_at)
            await publisher.deliver(input_message(cluster, record) for _, record in batch)
            self._time = max(self._time, batch[-1].known_at)
            self._unread += len(batch)
            if self._unread > MAX_UNREAD_RECORDS:
                self._unread = 0
                await _drained(cluster, skip="scorer")  # which commits only as it saves

    async def _close(self, cluster: Cluster) -> None:
        """Let the last operations fall quiet, and wait until all is archived."""
        await _drained(cluster, skip="scorer")
        while len(self._tally.closed) < self._suite.operations:
            self._time += self._scoring.settings.close_after_s * SECOND
            await asyncio.sleep(0.5)
        await _drained(cluster, skip="scorer")

    def _summary(self, url: str) -> str:
        events = self._tally.events
        return (
            f"{len(self._tally.closed)} simulated operations finished: {events['pain']} pain scores, "
            f"{events['death-30d']} surgical scores, {events['alerts']} alerts.\n"
            f"Check them with: periop replay --verify --database {url}"
        )


def _by_minute(records: Iterable[Timed]) -> Iterator[list[Timed]]:
    return (list(batch) for _, batch in groupby(records, lambda timed: timed.known_at // MINUTE))


async def _drained(cluster: Cluster, skip: str) -> None:
    for role, topics in cluster.topics.read_by().items():
        if role != skip:
            async with reader(cluster, cluster.group(role)) as consumer:
                while await lag(consumer, topics):
                    await asyncio.sleep(0.1)
