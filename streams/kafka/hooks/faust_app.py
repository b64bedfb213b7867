"""The private parts of Faust and its Kafka client that periop relies on. A test fails if one of them moves.

Stock Faust hands an agent one record at a time, at about 150 µs each, and commits past records whose outputs
were never delivered. Here the agent gets each fetch whole, as one `Poll`, and nothing is committed for it.
"""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import suppress
from inspect import isawaitable
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import faust
import faust.app
from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from aiokafka.errors import CommitFailedError, IllegalStateError, KafkaError
from faust.tables import TableManager
from faust.transport.drivers import aiokafka as driver

from ..cluster import Cluster

SESSION_TIMEOUT_S = 8
POLL_TIMEOUT_S = 0.25
FETCH_AHEAD_AFTER_S = 0.1
FETCH_BYTES = 2**20

_CARRIER_OFFSET = 2**62  # Faust drops a message whose offset is below the last one it saw


class Fetch(NamedTuple):
    """What one poll brought from one partition, which may be nothing."""

    records: list[ConsumerRecord]
    start: int | None
    """The position before the poll, or None if the poll began from the committed offset."""
    end: int | None
    highwater: int | None


Poll = dict[TopicPartition, Fetch]


class _Client(driver.AIOKafkaConsumerThread):
    """Faust's consumer thread, without the thread: passing the GIL to and fro slows every poll.

    Heartbeats therefore share the stages' loop, which nothing may hold for as long as the session timeout.
    """

    async def start(self) -> None:
        await self.on_start()

    async def stop(self) -> None:
        await self.on_thread_stop()

    async def call_thread(self, fun: Any, *args: Any, **kwargs: Any) -> Any:
        result = fun(*args, **kwargs)
        return await result if isawaitable(result) else result

    def _create_worker_consumer(self, transport: Any) -> AIOKafkaConsumer:
        return AIOKafkaConsumer(
            **cast(App, self.app).cluster.client_options(),
            group_id=self.app.conf.id,
            partition_assignment_strategy=[RoundRobinPartitionAssignor],
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            isolation_level="read_committed",
            session_timeout_ms=SESSION_TIMEOUT_S * 1000,
            heartbeat_interval_ms=500,
            rebalance_timeout_ms=60_000,
            max_poll_interval_ms=2**31 - 1,  # a sink that waits out a database outage keeps its partitions
            max_partition_fetch_bytes=FETCH_BYTES,
            fetch_max_wait_ms=50,
        )

    async def _fetch_records(
        self, consumer: AIOKafkaConsumer, active_partitions: Any, *_: Any, **__: Any
    ) -> Any:
        """Poll the partitions that are not paused, and give Faust the whole poll as one carrier record."""
        consumer._coordinator.check_errors()  # or a worker that can never rejoin its group lives on
        before = _states(consumer)
        consumer.resume(*before)
        starts = {tp: state._position for tp, state in before.items()}
        wanted = active_partitions - cast(App, self.app).paused
        if wanted:
            fetched = await super()._fetch_records(consumer, wanted, timeout=POLL_TIMEOUT_S)
        else:
            fetched = await asyncio.sleep(POLL_TIMEOUT_S, {})
        if fetched:  # or aiokafka would fetch again at once, and the next poll would be a step old
            consumer.pause(*_states(consumer))
        poll = {
            tp: Fetch(
                records=fetched.get(tp, []),
                start=starts[tp] if before.get(tp) is state else None,
                end=state._position,
                highwater=state.lso,
            )
            for tp, state in _states(consumer).items()
        }
        for tp in list(active_partitions):
            if tp in poll:
                return {tp: [_carrier(tp, poll)]}
        return {}

    def verify_event_path(self, now: float, tp: Any) -> None:
        """Do nothing: Faust's stall warnings assume that Faust does the committing."""

    def close(self) -> None:
        """Do nothing: Faust would close the client from the wrong loop, before it could leave its group."""


def _carrier(tp: TopicPartition, poll: Poll) -> SimpleNamespace:
    """A made-up record whose value is a whole poll, which Faust passes on as it would any other."""
    return SimpleNamespace(
        value=poll,
        topic=tp.topic,
        partition=tp.partition,
        offset=_CARRIER_OFFSET,
        key=None,
        headers=(),
        timestamp=0,
        timestamp_type=0,
        checksum=None,
        serialized_key_size=0,
        serialized_value_size=0,
    )


def _states(consumer: AIOKafkaConsumer) -> dict[TopicPartition, Any]:
    """aiokafka's own state, position included, for each partition that is assigned now."""
    subscription = consumer._subscription.subscription
    assignment = subscription and subscription.assignment
    return {tp: assignment.state_value(tp) for tp in assignment.tps} if assignment else {}


class _Consumer(driver.Consumer):
    """Faust's consumer, built on `_Client` and paced by the agent."""

    def _new_consumer_thread(self) -> _Client:
        return _Client(self, loop=self.loop, thread_loop=self.loop, beacon=self.beacon)

    async def _getmany(self, active_partitions: Any, timeout: float) -> Any:
        """Fetch the next poll once the agent is done with the last, or after `FETCH_AHEAD_AFTER_S`.

        Small polls would queue up behind a busy agent. Fetched when it is ready, they are one.
        """
        app = cast(App, self.app)
        if app.in_hand is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(FETCH_AHEAD_AFTER_S):
                    await app.ready_for_more.wait()
        carriers: Any = await super()._getmany(active_partitions, timeout)
        app.in_hand = next((carrier.value for (carrier,) in carriers.values()), None)
        app.ready_for_more.clear()
        return carriers

    def on_buffer_full(self, tp: Any) -> None:
        """Do nothing: Faust would stop draining the partition that carried the poll, and stall them all."""


class _WholePolls(faust.Schema):  # type: ignore[type-arg]
    """A schema that leaves a carrier's value, the poll, as it is."""

    def loads_value(self, app: Any, message: Any, **_: Any) -> Any:
        return message.value


class _NoTables(TableManager):
    """A table manager for an app that has no tables."""

    async def on_start(self) -> None:
        """Start at once, where Faust would wait a second for tables to be declared."""
        await self._update_channels()
        await self.recovery.start()


class App(faust.App):
    """A Faust app that only consumes: no web server, no tables, no topics of its own."""

    class BootStrategy(faust.app.BootStrategy):
        enable_kafka_producer = False

    def __init__(self, cluster: Cluster, role: str, **options: Any) -> None:
        super().__init__(
            cluster.group(role),
            broker=[f"kafka://{address}" for address in cluster.broker.split(",")],
            TableManager=_NoTables,
            web_enabled=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            stream_buffer_maxsize=1,
            stream_recovery_delay=0,
            stream_wait_empty=False,
            stream_processing_timeout=float("inf"),
            **options,
        )
        self.cluster = cluster
        self.paused: frozenset[TopicPartition] = frozenset()
        self.in_hand: Poll | None = None
        self.ready_for_more = asyncio.Event()
        self.finalize()
        self.transport.Consumer = _Consumer  # type: ignore[misc]

    def _create_directories(self) -> None:
        """Do nothing: there is nothing to store."""

    def polls(self, topics: Collection[str]) -> faust.TopicT:
        """A Faust channel over these topics, each of whose items is a whole `Poll`."""
        return self.topic(*topics, schema=_WholePolls(), acks=False)

    def done_with(self, poll: Poll) -> None:
        """Say that the agent has handled this poll. If it is the latest, the next is fetched at once."""
        if poll is self.in_hand:
            self.ready_for_more.set()

    async def kafka(self, method: str, *arguments: Any) -> Any:
        """Call a method of the aiokafka consumer by name, and return its result."""
        thread = cast(_Consumer, self.consumer)._thread
        consumer = cast(_Client, thread)._ensure_consumer()
        return await thread.call_thread(getattr(consumer, method), *arguments)

    async def commit_offsets(self, offsets: Mapping[TopicPartition, int]) -> bool:
        """Commit these offsets for the group, and say whether that worked.

        It is False if the group has moved on. The next owner then repeats the work, which is safe.
        """
        try:
            await self.kafka("commit", dict(offsets))
        except KafkaError as error:
            if error.retriable or isinstance(error, CommitFailedError | IllegalStateError):
                return False
            raise
        return True
