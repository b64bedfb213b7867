"""Quix Streams: two topics concatenated into one stateful step, with RocksDB and a changelog."""

from quixstreams import Application, message_context

from periop.schemas import wire

from . import job

cluster = job.cluster()
names = cluster.topics
step = job.PerMessage(names.his)


def main():
    app = Application(
        broker_address=cluster.broker,
        consumer_group=cluster.prefix,
        auto_offset_reset="earliest",
        state_dir="state",
        loglevel="WARNING",
    )
    raw = {"value_deserializer": "bytes", "value_serializer": "bytes"}
    topics = names.vitals, names.his, names.pain_risk, names.surgical_risk, names.alerts
    vitals, his, *outputs = (app.topic(name, **raw) for name in topics)
    by_name = {topic.name: topic for topic in outputs}

    def score(value, key, _timestamp, _headers, state):
        at = message_context()
        events = step(
            key.decode(), at.topic, at.partition, at.offset, value, state.get_bytes, state.set_bytes
        )
        return [(names.of(event), wire.encode(event)) for event in events]

    scored = app.dataframe(vitals).concat(app.dataframe(his))
    scored = scored.apply(score, stateful=True, metadata=True, expand=True)
    for name, topic in by_name.items():
        scored.filter(lambda pair, name=name: pair[0] == name).apply(lambda pair: pair[1]).to_topic(topic)
    app.run()


with job.measured():
    main()
