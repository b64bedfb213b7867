"""The demo's broker: librdkafka's in-process cluster, which speaks Kafka's protocol on loopback.

It keeps 5 MB in each partition and nothing on disk, so it backs no claim about durability or speed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple

from confluent_kafka import Producer

from ..streams.cluster import Cluster


@contextmanager
def embedded_cluster() -> Iterator[Cluster]:
    host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = host.list_topics(timeout=30).brokers.values()
    cluster = Cluster(f"{broker.host}:{broker.port}")
    for topic in astuple(cluster.topics):
        host.list_topics(topic, timeout=30)  # asking for a topic creates it
    try:
        yield cluster
    finally:
        host.close()
