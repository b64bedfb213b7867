"""Faust as its user guide writes it: an agent that takes one event at a time, and a table."""

import asyncio
import signal

import faust
import uvloop

from periop.schemas import wire

from . import job

cluster = job.cluster()
names = cluster.topics
step = job.PerMessage(names.his)


async def main():
    app = faust.App(
        cluster.prefix,
        broker=f"kafka://{cluster.broker}",
        value_serializer="raw",
        web_enabled=False,
        topic_allow_declare=False,
        topic_disable_leader=True,
        table_standby_replicas=0,
        stream_recovery_delay=0,
        producer_linger=0.005,
        producer_max_batch_size=500_000,
        loop=asyncio.get_running_loop(),
    )
    raw = {"key_type": bytes, "value_type": bytes}
    table = app.Table("state", **raw, changelog_topic=app.topic(names.changelog, **raw, acks=False))
    outputs = {name: app.topic(name, **raw) for name in (names.pain_risk, names.surgical_risk, names.alerts)}

    @app.agent(app.topic(names.vitals, names.his, **raw))
    async def score(stream):
        async for event in stream.events():
            key, message = event.key, event.message

            def get(slot, key=key):
                return table.get(key + slot.encode())

            def put(slot, value, key=key):
                table[key + slot.encode()] = value

            for output in step(key.decode(), *message.tp, message.offset, event.value, get, put):
                await outputs[names.of(output)].send(key=key, value=wire.encode(output))

    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    await app.start()
    await stop.wait()
    await app.stop()


with job.measured():
    uvloop.run(main())
