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


@contextmanager
def embedded_cluster() -> Iterator[Cluster]:
    # Through rdkafka_mock.h, because Python's binding cannot lift the 3 s that a new group waits for members.
    library = CDLL(cimpl.__file__)
    for maker in (library.rd_kafka_conf_new, library.rd_kafka_new, library.rd_kafka_mock_cluster_new):
        maker.restype = _Handle
    library.rd_kafka_mock_cluster_bootstraps.restype = c_char_p

    options, why = library.rd_kafka_conf_new(), create_string_buffer(512)
    library.rd_kafka_conf_set(options, b"log_level", b"0", why, c_size_t(len(why)))
    with ExitStack() as stack:
        if not (host := library.rd_kafka_new(_PRODUCER, options, why, c_size_t(len(why)))):
            raise OSError(f"cannot start the demo's broker: {why.value.decode()}")
        stack.callback(library.rd_kafka_destroy, host)
        if not (brokers := library.rd_kafka_mock_cluster_new(host, 1)):
            raise OSError("the demo's broker cannot listen on loopback")
        stack.callback(library.rd_kafka_mock_cluster_destroy, brokers)
        library.rd_kafka_mock_group_initial_rebalance_delay_ms(brokers, 0)
        cluster = Cluster(library.rd_kafka_mock_cluster_bootstraps(brokers).decode())
        # Asking for a topic creates it, without the second that rd_kafka_mock_topic_create often waits.
        asker = Producer({"bootstrap.servers": cluster.broker, "log_level": 0})
        for topic in astuple(cluster.topics):
            asker.list_topics(topic, timeout=30)
        asker.close()
        yield cluster


class _Handle(c_void_p):
    """ctypes would turn a plain c_void_p into an int, and pass that back as 32 bits."""
