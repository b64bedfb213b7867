"""Recordings as one stream, in the order that things became known, played at any speed."""

import asyncio
import heapq
from bisect import bisect_right
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from ..schemas.his import HisEvent
from ..schemas.record import NEVER, SECOND, InvalidInput
from ..schemas.timeline import standing
from ..schemas.vitals import VitalsSample
from ..streams.kafka.admin import reader
from ..streams.kafka.cluster import Cluster
from ..streams.kafka.hooks.metadata import partitions_of
from ..streams.kafka.wall_clock import wall_clock
from ..streams.publisher import Publisher, input_message
from .recording import Recording

BATCH_RECORDS = 2_000


class TimedRecord(NamedTuple):
    """A sample or a HIS event, with the time at which its sender would send it."""

    known_at: int
    record: VitalsSample | HisEvent


def parse_speed(text: str) -> float:
    """The value of `--speed` as a multiple of real time, such as 60 for `60x`. `max` is infinity."""
    try:
        speed = inf if text.lower() == "max" else float(text.lower().removesuffix("x"))
    except ValueError:
        speed = 0
    if not speed > 0:
        raise InvalidInput("bad-setting", f"--speed is {text!r}: give a number above 0, or max")
    return speed


def first_known_at(recording: Recording) -> int:
    """When the recording's first event or sample became known. It is 0 for an empty recording."""
    first_event = [event.known_at for event in recording.events[:1]]
    first_sample: list[int] = recording.rows["at"][:1].tolist()
    return min(first_event + first_sample, default=0)


def merged(
    recordings: Iterable[Recording], *, until: int = NEVER, by_location: bool = False
) -> Iterator[TimedRecord]:
    """The events and samples of all the recordings as one stream, in the order that they became known.

    Give the recordings in order of `first_known_at`: only those under way are then held in memory.

    Nothing known after `until` is included. With `by_location`, a sample names the place that the
    milestones put the patient in, and its monitor, instead of the operation.
    """
    # At one instant facts come first, so that a patient is in the room before the monitor's first sample.
    heap: list[tuple[int, bool, int, TimedRecord, Iterator[TimedRecord]]] = []
    serial = count()

    def queue(source: Iterator[TimedRecord]) -> None:
        item = next(source, None)
        if item and item.known_at <= until:
            is_sample = isinstance(item.record, VitalsSample)
            heapq.heappush(heap, (item.known_at, is_sample, next(serial), item, source))

    def drain(before: int) -> Iterator[TimedRecord]:
        while heap and heap[0][0] < before:
            *_, item, source = heapq.heappop(heap)
            yield item
            queue(source)

    for recording in recordings:
        yield from drain(first_known_at(recording))
        # Apart, so that follow-up weeks away does not keep the samples in memory.
        queue(TimedRecord(event.known_at, event) for event in recording.events)
        samples = _located(recording) if by_location else recording.samples()
        queue(TimedRecord(sample.observed_at, sample) for sample in samples)
    yield from drain(NEVER)


def _located(recording: Recording) -> Iterator[VitalsSample]:
    """The samples, each named by the patient's place. One from before any place keeps its operation id."""
    moves = [
        (event.occurred_at, event.milestone.location)
        for event in standing(recording.events)
        if event.milestone and event.milestone.location
    ]
    times = [at for at, _ in moves]
    for sample in recording.samples():
        moves_made = bisect_right(times, sample.observed_at)
        if moves_made:
            _, place = moves[moves_made - 1]
            yield replace(sample, operation_id=None, location=place, device_id=f"monitor-{place}")
        else:
            yield sample


async def paced(
    stream: Iterable[TimedRecord], speed: float = inf, origin: int | None = None
) -> AsyncIterator[list[TimedRecord]]:
    """Batches, each when it is due and never before the wall clock has reached its records' own times.

    `origin` is the stream's time at the start, by default its first record's. Anything earlier is overdue.
    """
    began = wall_clock()
    now = began
    batch: list[TimedRecord] = []
    for item in stream:
        if origin is None:
            origin = item.known_at
        due = max(began + (item.known_at - origin) / speed, item.known_at)
        if batch and (due > now or len(batch) >= BATCH_RECORDS):
            yield batch
            batch = []
        # The clock is read again only for a record that does not yet look due.
        while due > now:
            now = wall_clock()
            if due > now:
                await asyncio.sleep((due - now) / SECOND)
        batch.append(item)
    if batch:
        yield batch


async def require_input_topics(cluster: Cluster) -> None:
    """Raise `InvalidInput` unless Kafka has both input topics.

    A producer would wait 40 seconds for a missing topic, and then not say which.
    """
    async with reader(cluster) as consumer:
        for topic in (cluster.topics.vitals, cluster.topics.his):
            if not await partitions_of(consumer, [topic]):
                raise InvalidInput("bad-setting", f"Kafka has no topic {topic}: run periop topics create")


async def publish(
    stream: Iterable[TimedRecord],
    cluster: Cluster,
    speed: float = inf,
    origin: int | None = None,
    on_sent: Callable[[list[TimedRecord]], object] | None = None,
) -> int:
    """Send a stream to the input topics as `paced` times it. Returns how many records Kafka took."""
    sent = 0
    async with Publisher.open(cluster) as publisher:
        async for batch in paced(stream, speed, origin):
            await publisher.deliver(input_message(cluster, record) for _, record in batch)
            sent += len(batch)
            if on_sent:
                on_sent(batch)
    return sent


@dataclass
class Published:
    """How much was sent to the input topics."""

    operations: int = 0
    records: int = 0

    def summary(self) -> str:
        """The counts, as one line for the user."""
        return f"{self.operations:,} operations published in {self.records:,} records"


def publish_recordings(recordings: Iterable[Recording], cluster: Cluster) -> Published:
    """Send operations of the past to the input topics, at full speed."""
    done = Published()

    def counted() -> Iterator[Recording]:
        for recording in recordings:
            done.operations += 1
            yield recording

    asyncio.run(require_input_topics(cluster))
    done.records = asyncio.run(publish(merged(counted()), cluster))
    return done
