"""What is delivered arrives whole, in order, and where Kafka's own producers would put it."""

import pytest
from confluent_kafka import Producer

from periop.streams.publisher import MAX_SENT_SINGLY, MESSAGES_PER_TURN, Message
from support.services.workers import publish, read_topic


@pytest.mark.parametrize("count", [MAX_SENT_SINGLY, MESSAGES_PER_TURN + MAX_SENT_SINGLY])
def test_each_keys_messages_keep_their_order_and_partition(cluster, count):
    keys = [b"op-%d" % (i % 7) for i in range(count)]
    values = [None if i % 5 == 0 else b"%d" % i * 100 for i in range(count)]  # several batches' worth
    ours = [
        (key, value, (("n", b"%d" % i),)) for i, (key, value) in enumerate(zip(keys, values, strict=True))
    ]
    publish(cluster, [Message(cluster.topics.vitals, key, value, None, mark) for key, value, mark in ours])
    theirs = Producer({"bootstrap.servers": cluster.broker, "partitioner": "murmur2_random"})
    for key in set(keys):
        theirs.produce(cluster.topics.his, b"x", key)
    assert theirs.flush(60) == 0

    arrived = read_topic(cluster, cluster.topics.vitals)
    for record in read_topic(cluster, cluster.topics.his):
        same = [r for r in arrived if r.key == record.key]
        assert {r.partition for r in same} == {record.partition}
        assert [(r.key, r.value, r.headers) for r in same] == [sent for sent in ours if sent[0] == record.key]
    assert len(arrived) == count
