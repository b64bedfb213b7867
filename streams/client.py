"""Risks and alerts for a consumer: decoded, without repeats, and acknowledged only once handled."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar, cast

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, ConsumerRecord, TopicPartition
from aiokafka.errors import CommitFailedError, IllegalStateError, KafkaError

from ..schemas import wire
from ..schemas.outputs import AlertEvent, AlertState, RiskEvent
from ..schemas.record import SECOND, InvalidInput
from .kafka.admin import reader
from .kafka.cluster import Cluster
from .kafka.hooks.metadata import partitions_of
from .kafka.wall_clock import wall_clock

Event = RiskEvent | AlertEvent
E = TypeVar("E", bound=Event)

FRESH_FOR_S = 900
LOOK_BACK = 2_000
"""Acknowledged records read again in each partition on starting, so that a repeat of them is still known."""
REMEMBERED = 200_000
"""Alerts and score series whose newest event is remembered."""


@dataclass(frozen=True)
class Delivery(Generic[E]):
    """An event as a subscriber gets it, with what is needed to judge whether it is still worth acting on."""

    event: E
    age_s: float
    """From the event's data to this delivery, wherever the time was spent."""
    overtaken: bool
    """The alert's end, or a newer score, is already waiting behind it."""
    fresh: bool
    """Neither overtaken nor older than the subscription's `fresh_for_s`."""


class _Fetched(NamedTuple):
    """A record's place, and its event or the reason that it cannot be read."""

    partition: TopicPartition
    offset: int
    event: Event | InvalidInput
    due: bool
    """False for one from before the start, which is read only to recognise its repeats."""


def _series(event: Event) -> tuple[str, str]:
    """The series that an event belongs to: one alert, or the scores for one outcome of an operation.

    Within a series, a higher sequence supersedes a lower.
    """
    return event.operation_id, event.alert_id if isinstance(event, AlertEvent) else event.outcome


class Subscription(Generic[E]):
    """The deliveries of `subscribe`, to be read with `async for`.

    Asking for the next delivery acknowledges the last, so one whose handling fails comes again.
    """

    def __init__(
        self,
        consumer: AIOKafkaConsumer,
        framing: wire.Framing,
        kinds: Mapping[str, type[Event]],
        *,
        since: Mapping[str, int | None] | None,
        fresh_for_s: float,
        on_unreadable: Callable[[InvalidInput], None] | None,
        now: Callable[[], int],
    ) -> None:
        """Wrap a started consumer. `since` holds each topic's start, or is None for a member of a group."""
        self._consumer = consumer
        self._framing = framing
        self._kinds = kinds
        self._since = since
        self._fresh_for_s = fresh_for_s
        self._on_unreadable = on_unreadable
        self._now = now
        self._undecoded: list[ConsumerRecord] = []
        self._queue: deque[_Fetched] = deque()
        self._handed_out: _Fetched | None = None
        self._handled: OrderedDict[tuple[str, str], int] = OrderedDict()
        """The highest sequence handled in each series, with the least recently seen series first."""
        self._waiting: dict[tuple[str, str], int] = {}
        """The highest sequence of a score, or of an alert's end, in each series of the latest fetch."""
        self._resumed_at: dict[TopicPartition, int] = {}
        self._uncommitted: dict[TopicPartition, int] = {}

    def __aiter__(self) -> "Subscription[E]":
        # A loop that starts again was left by an error or a break, so its last delivery was not handled.
        if self._handed_out:
            self._queue.appendleft(self._handed_out)
            self._handed_out = None
        return self

    async def __anext__(self) -> Delivery[E]:
        await self.acknowledge()
        while True:
            while not self._queue:
                await self.commit()
                await self._fetch()
            _, _, event, due = self._queue[0]
            if isinstance(event, InvalidInput):
                if due and self._on_unreadable is None:
                    raise event
                if due and self._on_unreadable:
                    self._on_unreadable(event)
            elif due and event.sequence > self._handled.get(_series(event), -1):
                self._handed_out = self._queue.popleft()
                return self._delivery(event)
            self._mark_handled(self._queue.popleft())

    async def acknowledge(self) -> None:
        """Count the last delivery as handled now, as before leaving the loop."""
        done = self._handed_out
        if done:
            self._handed_out = None
            self._mark_handled(done)
            if isinstance(done.event, AlertEvent):  # scores are committed a batch at a time
                await self.commit()

    async def commit(self) -> None:
        """Tell Kafka what has been acknowledged so far."""
        offsets = self._uncommitted
        self._uncommitted = {}
        if offsets and self._since is None:
            # The partition has gone to another member, which is given these events again.
            with suppress(CommitFailedError, IllegalStateError):
                await self._consumer.commit(offsets)

    @property
    def awaits_registry(self) -> bool:
        """Whether records have come whose schemas the registry has yet to give."""
        return bool(self._undecoded)

    async def backlog(self) -> int:
        """How many records wait. It asks the broker, so it also shows that the broker is there."""
        ends = await self._consumer.end_offsets(list(self._consumer.assignment()))
        unfetched = [max(end - await self._consumer.position(tp), 0) for tp, end in ends.items()]
        return int(sum(unfetched)) + len(self._queue)

    async def resume(self, partitions: Collection[TopicPartition]) -> None:
        """Go to where the group left off in each of its newly assigned partitions."""
        self._undecoded.clear()
        self._queue.clear()
        self._uncommitted.clear()
        self._resumed_at.clear()
        for partition in partitions:
            self._resumed_at[partition] = await self._consumer.committed(partition) or 0
            self._consumer.seek(partition, max(self._resumed_at[partition] - LOOK_BACK, 0))

    async def _fetch(self) -> None:
        """Poll once, wait for any unknown schemas, and queue what came."""
        await asyncio.sleep(0)  # with a backlog at hand, nothing below would let another task run
        if not self._undecoded:
            batches = await self._consumer.getmany(timeout_ms=1_000, max_records=1_000)
            for partition, records in batches.items():
                # What is fetched while `resume` is still asking where to go is read again from there.
                if self._since is not None or partition in self._resumed_at:
                    self._undecoded += records
        await self._framing.learn([record.value for record in self._undecoded])
        self._queue_undecoded()

    def _queue_undecoded(self) -> None:
        """Decode the fetched records onto the queue, and note which events overtake earlier ones."""
        self._waiting.clear()
        for record in self._undecoded:
            partition = TopicPartition(record.topic, record.partition)
            event = self._decode(record)
            if self._since is None:
                due = record.offset >= self._resumed_at[partition]
            else:
                due = record.timestamp >= (self._since[record.topic] or 0)
            self._queue.append(_Fetched(partition, record.offset, event, due))
            ends_alert = isinstance(event, AlertEvent) and event.state is AlertState.CLEARED
            if not isinstance(event, InvalidInput) and (ends_alert or isinstance(event, RiskEvent)):
                self._waiting[_series(event)] = max(event.sequence, self._waiting.get(_series(event), -1))
        self._undecoded.clear()

    def _decode(self, record: ConsumerRecord) -> Event | InvalidInput:
        """The record's event, or an error that says where the unreadable record is."""
        try:
            return wire.decode(record.value or b"", self._kinds[record.topic], self._framing)
        except InvalidInput as error:
            where = f"{record.topic}, partition {record.partition}, offset {record.offset}"
            return InvalidInput(error.reason, f"cannot read {where}: {error}")

    def _delivery(self, event: Event) -> Delivery[E]:
        age_s = max(self._now() - event.event_time, 0) / SECOND
        overtaken = self._waiting.get(_series(event), -1) > event.sequence
        fresh = age_s <= self._fresh_for_s and not overtaken
        return Delivery(cast(E, event), age_s, overtaken, fresh)

    def _mark_handled(self, fetched: _Fetched) -> None:
        """Let the record's offset be committed, and remember its sequence so that a repeat is dropped."""
        if fetched.due:
            self._uncommitted[fetched.partition] = fetched.offset + 1
        event = fetched.event
        if not isinstance(event, InvalidInput):
            series = _series(event)
            self._handled[series] = max(event.sequence, self._handled.pop(series, -1))
            if len(self._handled) > REMEMBERED:
                self._handled.popitem(last=False)


class _RebalanceListener(ConsumerRebalanceListener):  # type: ignore[misc]
    """Resets a subscription whenever its group moves partitions between members."""

    def __init__(self, subscription: Subscription[E]) -> None:
        self._resume = subscription.resume

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        await self._resume(())

    async def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        await self._resume(assigned)


@asynccontextmanager
async def subscribe(
    cluster: Cluster,
    *kinds: type[E],
    group: str | None = None,
    since: int | Mapping[type[E], int] | None = None,
    fresh_for_s: float = FRESH_FOR_S,
    on_unreadable: Callable[[InvalidInput], None] | None = None,
    now: Callable[[], int] = wall_clock,
) -> AsyncIterator[Subscription[E]]:
    """Subscribe to `AlertEvent`, `RiskEvent` or both.

    With a `group`, start where that group left off, or the first time at the oldest event that Kafka holds.
    Without one, keep no place: start with what was published from `since` on, by default from now.
    A record that cannot be decoded raises `InvalidInput`, unless `on_unreadable` takes the error.
    """
    if not kinds or (group is not None and since is not None):
        raise ValueError("name AlertEvent, RiskEvent or both, and at most one of group and since")
    if group in [cluster.group(role) for role in cluster.topics.read_by()]:
        raise InvalidInput("bad-setting", f"the group {group} is the workers' own: choose another name")
    topics = _topics_of(cluster, kinds)
    starts = {
        topic: since.get(cast(type[E], kind)) if isinstance(since, Mapping) else since
        for topic, kind in topics.items()
    }

    async with reader(cluster, group) as consumer:
        partitions = await partitions_of(consumer, topics)
        absent = topics.keys() - {partition.topic for partition in partitions}
        if absent:
            raise InvalidInput("no-topic", f"there is no topic {min(absent)}: run periop topics create")
        subscription: Subscription[E] = Subscription(
            consumer,
            cluster.framing,
            topics,
            since=starts if group is None else None,
            fresh_for_s=fresh_for_s,
            on_unreadable=on_unreadable,
            now=now,
        )
        if group is None:
            consumer.assign(partitions)
            for partition in partitions:
                offset = await _offset_at(consumer, partition, starts[partition.topic])
                consumer.seek(partition, offset)
        else:
            consumer.subscribe(list(topics), listener=_RebalanceListener(subscription))
        try:
            yield subscription
        finally:
            with suppress(KafkaError, TimeoutError):  # what is not committed comes again
                await asyncio.wait_for(subscription.commit(), 5)


def _topics_of(cluster: Cluster, kinds: Collection[type[E]]) -> dict[str, type[Event]]:
    """The topics that carry these kinds of event, each with its kind."""
    names = cluster.topics
    published: dict[str, type[Event]] = {
        names.alerts: AlertEvent,
        names.pain_risk: RiskEvent,
        names.surgical_risk: RiskEvent,
    }
    return {topic: kind for topic, kind in published.items() if kind in kinds}


async def _offset_at(consumer: AIOKafkaConsumer, partition: TopicPartition, since: int | None) -> int:
    """The offset to read from to get what was published from `since` on. For None, it is the end."""
    # The end is read first, so that a record which arrives between the questions is not skipped.
    end: int = (await consumer.end_offsets([partition]))[partition]
    if since is None:
        return end
    first: int = (await consumer.beginning_offsets([partition]))[partition]
    if since <= 0:
        return first
    found = (await consumer.offsets_for_times({partition: since}))[partition]
    # The embedded broker finds nothing by time, so the newest records are read and judged one by one.
    return int(found.offset) if found else max(end - LOOK_BACK, first)
