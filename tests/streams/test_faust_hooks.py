"""If one of these fails, Faust or aiokafka has moved something that faust_hooks.py overrides or reads."""

import inspect

import faust
import pytest
from aiokafka import AIOKafkaConsumer, ConsumerRecord
from aiokafka.consumer import fetcher
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.consumer.subscription_state import TopicPartitionState
from faust.transport.drivers import aiokafka as driver

from periop.streams import faust_hooks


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
        (GroupCoordinator, "def check_errors("),
        (TopicPartitionState.__init__, "self._position ="),
        (TopicPartitionState.__init__, "self.lso ="),
    ],
)
def test_private_hooks_are_where_we_expect(caller, uses):
    assert uses in inspect.getsource(caller)


def test_our_record_has_the_fields_of_aiokafkas():
    assert faust_hooks._Record.__struct_fields__ == tuple(ConsumerRecord.__dataclass_fields__)
    assert "return ConsumerRecord(" in inspect.getsource(fetcher.PartitionRecords)
