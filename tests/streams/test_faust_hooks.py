"""If one of these fails, Faust or aiokafka has moved something that the hooks override or read."""

import asyncio
import inspect
import logging

import faust
import faust.tables
import pytest
from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.consumer import fetcher
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.consumer.subscription_state import Assignment, TopicPartitionState
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords
from faust.transport.drivers import aiokafka as driver

from periop.app.service.logs import JsonLines
from periop.streams.kafka.hooks import faust_app, fetching


@pytest.mark.parametrize(
    ("caller", "uses"),
    [
        (driver.AIOKafkaConsumerThread._create_consumer, "self._create_worker_consumer(transport)"),
        (driver.AIOKafkaConsumerThread.getmany, "self._fetch_records"),
        (driver.ThreadDelegateConsumer.__init__, "self._new_consumer_thread()"),
        (driver.Consumer.verify_event_path, "self._thread.verify_event_path("),
        (driver.ThreadDelegateConsumer.close, "self._thread.close()"),
        (driver.Transport.create_consumer, "self.Consumer("),
        (faust.App.on_first_start, "self._create_directories()"),
        (AIOKafkaConsumer.start, "self._coordinator ="),
        (AIOKafkaConsumer.__init__, "self._subscription ="),
        (AIOKafkaConsumer.__init__, "self._client ="),
        (
            faust.tables.TableManager.on_start,
            "await self._update_channels()\n            await self.recovery.start()",
        ),
        (fetcher.Fetcher._proc_fetch_request, "self._records[tp] = FetchResult("),
        (driver.Consumer.on_buffer_full, "self._buffered_partitions.add(tp)"),
        (driver.Consumer._wait_next_records, "await self._getmany("),
        (driver.AIOKafkaConsumerThread.getmany, "self.call_thread("),
        (driver.AIOKafkaConsumerThread.on_start, "await self._consumer.start()"),
        (driver.AIOKafkaConsumerThread.on_thread_stop, "await self._consumer.stop()"),
        (GroupCoordinator, "def check_errors("),
        (TopicPartitionState.__init__, "self._position ="),
        (TopicPartitionState.__init__, "self.lso ="),
    ],
)
def test_private_hooks_are_where_we_expect(caller, uses):
    assert uses in inspect.getsource(caller)


def test_our_record_has_the_fields_of_aiokafkas():
    assert fetching._LightRecord.__struct_fields__ == tuple(ConsumerRecord.__dataclass_fields__)
    assert "return ConsumerRecord(" in inspect.getsource(fetcher.PartitionRecords)


def test_what_faust_logs_under_the_name_of_our_subclass_is_not_trusted():
    record = logging.LogRecord(faust_app.App.__module__, logging.ERROR, "", 0, "got %r", ("MARKER",), None)
    assert "MARKER" not in JsonLines().format(record)


def batch(first, values):
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 2**20)
    for i, value in enumerate(values):
        builder.append(i, 1_000 + i, value and b"key", value, [("name", b"text")] * (i % 2))
    return first.to_bytes(8) + bytes(builder.build()[8:])


def drained(kind, data, position):
    tp = TopicPartition("topic", 3)
    assignment = Assignment([tp])
    assignment.state_value(tp).seek(position)
    records = fetcher.PartitionRecords(tp, MemoryRecords(data), [], position, None, None, True, 1)
    result = kind(tp, assignment=assignment, partition_records=records, backoff=0)
    return result.getall(), assignment.state_value(tp).position, result.has_more()


@pytest.mark.parametrize("position", [10, 12, 13])
def test_a_fetch_drains_as_it_does_in_aiokafka(position):
    fetching.install_fast_fetching()  # so that both build the same class of record

    async def both():
        data = batch(10, [b"a", None, b""]) + batch(20, [b"b", b"c"]) + batch(22, [b"cut short"])[:-3]
        ours, theirs = (drained(kind, data, position) for kind in fetching._FetchResult.__mro__[:2])
        assert ours == theirs and ours[1] == 22
        with pytest.raises(CorruptRecordException):
            drained(fetching._FetchResult, batch(13, [b"value"]).replace(b"value", b"vAlue"), position)

    asyncio.run(both())
