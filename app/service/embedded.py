"""The demo's broker: librdkafka's in-process cluster, which speaks Kafka's protocol on loopback.

It keeps 5 MB in each partition and nothing on disk, so it backs no claim about durability or speed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import CDLL, c_char_p, c_size_t, c_void_p, create_string_buffer
from dataclasses import astuple

from confluent_kafka import Producer, cimpl

from ...streams.kafka.cluster import Cluster

_PRODUCER = 0
"""librdkafka's RD_KAFKA_PRODUCER."""


@contextmanager
def embedded_cluster() -> Iterator[Cluster]:
    """Run one broker inside this process until the block ends, with all of periop's topics on it."""
    # Through rdkafka_mock.h, because Python's binding cannot lift the 3 s that a new group waits for members.
    library = CDLL(cimpl.__file__)
    for maker in (library.rd_kafka_conf_new, library.rd_kafka_new, library.rd_kafka_mock_cluster_new):
        maker.restype = _Handle
    library.rd_kafka_mock_cluster_bootstraps.restype = c_char_p

    options = library.rd_kafka_conf_new()
    error = create_string_buffer(512)
    library.rd_kafka_conf_set(options, b"log_level", b"0", error, c_size_t(len(error)))
    with ExitStack() as stack:
        client = library.rd_kafka_new(_PRODUCER, options, error, c_size_t(len(error)))
        if not client:
            raise OSError(f"cannot start the demo's broker: {error.value.decode()}")
        stack.callback(library.rd_kafka_destroy, client)
        brokers = library.rd_kafka_mock_cluster_new(client, 1)
        if not brokers:
            raise OSError("the demo's broker cannot listen on loopback")
        stack.callback(library.rd_kafka_mock_cluster_destroy, brokers)
        library.rd_kafka_mock_group_initial_rebalance_delay_ms(brokers, 0)
        cluster = Cluster(library.rd_kafka_mock_cluster_bootstraps(brokers).decode())
        _create_topics(cluster)
        yield cluster


def _create_topics(cluster: Cluster) -> None:
    """Create each topic by asking for it, without the second that rd_kafka_mock_topic_create often waits."""
    producer = Producer({"bootstrap.servers": cluster.broker, "log_level": 0})
    for topic in astuple(cluster.topics):
        producer.list_topics(topic, timeout=30)
    producer.close()


class _Handle(c_void_p):
    """A pointer from librdkafka. ctypes would turn a plain c_void_p into an int, and pass back 32 bits."""
