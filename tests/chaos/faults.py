"""The faults. Each takes a `Run`, does its harm, undoes it, and is false if it found no chance to strike."""

import asyncio
import json
import signal
import time
from functools import partial

from confluent_kafka import Consumer, ElectionType, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient

from periop.schemas.avsc import current_file
from periop.schemas.vitals import VitalsSample
from periop.streams.kafka.admin import admin_client
from support.services import wait_until

from .checker import records
from .launcher import SESSION_TIMEOUT_S

STEPS = (
    "sequencer before journal", "sequencer amid journal", "sequencer before ack", "sequencer after ack",
    "matcher before journal", "matcher before ack", "matcher after matching",
    "scorer before pain_risk", "scorer amid pain_risk", "scorer after pain_risk", "scorer before changelog",
    "scorer after changelog", "scorer after tombstones", "scorer before alerts", "scorer after alerts",
    "scorer before ack", "scorer after ack",
    "sink before database", "sink amid database", "sink before ack", "sink after ack",
)  # fmt: skip
COORDINATOR_AWAY = (
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError._WAIT_COORD,
    KafkaError._TIMED_OUT,
    KafkaError._TRANSPORT,
)


def kill_at(step, run):
    return run.fleet.trap(step, signal.SIGKILL)


def pause_at(step, run):
    """It wakes in the middle of that step, after another worker has had time to take over and move on."""
    if struck := run.fleet.trap(step, signal.SIGSTOP):
        time.sleep(SESSION_TIMEOUT_S + run.rng.uniform(2, 4))
    run.fleet.signal_all(signal.SIGCONT)
    return struck


def join_or_leave(run):
    if len(run.fleet.workers) < 3:
        return run.fleet.start()
    run.fleet.stop(run.rng.choice(run.fleet.workers))
    return True


def kill_broker(run):
    """The next faults strike while it is still coming back."""
    return _restart(run, [run.rng.choice(run.kafka.brokers)])


def kill_all_brokers(run):
    return _restart(run, run.kafka.brokers)


def _restart(run, brokers):
    wait_until_in_sync(run.kafka)
    run.fleet.wait_ready()
    for broker in brokers:
        broker.kill()
    time.sleep(run.rng.uniform(1, 5))
    for broker in brokers:
        broker.start()
    if len(brokers) == len(run.kafka.brokers):  # a worker that is started with no broker at all exits
        for broker in brokers:
            broker.wait()
    return True


def move_leaders(run):
    """A broker freezes until others lead its partitions, wakes thinking it still does, and gets them back."""
    wait_until_in_sync(run.kafka)
    node, broker = run.rng.choice(list(enumerate(run.kafka.brokers)))
    others = AdminClient(
        _options(",".join(f"127.0.0.1:{b.port}" for b in run.kafka.brokers if b is not broker))
    )
    broker.process.send_signal(signal.SIGSTOP)
    try:
        wait_until(
            lambda: _everywhere(others, len(run.kafka.brokers) - 1, lambda p: p.leader != node), "leaders"
        )
    finally:
        broker.process.send_signal(signal.SIGCONT)
    wait_until_in_sync(run.kafka)
    others.elect_leaders(ElectionType.PREFERRED).exception(60)
    return True


def _options(broker):
    return {"bootstrap.servers": broker, "log_level": 0}


def _everywhere(admin, brokers, holds):
    """Whether that many brokers are up, and `holds` is true of every partition."""
    try:
        metadata = admin.list_topics(timeout=2)
    except KafkaException:  # it asked a broker that is away
        return False
    partitions = (partition for topic in metadata.topics.values() for partition in topic.partitions.values())
    return len(metadata.brokers) == brokers and all(map(holds, partitions))


def wait_until_in_sync(kafka):
    """Three brokers promise nothing once two have failed."""
    for broker in kafka.brokers:
        broker.wait()
    admin, brokers = AdminClient(_options(kafka.address)), len(kafka.brokers)
    wait_until(lambda: _everywhere(admin, brokers, lambda p: len(p.isrs) == len(p.replicas)), "replicas", 300)


def database_outage(run):
    """Alerts have to keep coming while it lasts."""

    def alerts():
        return len({record.value() for record in records(run.cluster.broker, run.cluster.topics.alerts)})

    run.postgres.kill()
    try:
        time.sleep(1)
        before = alerts()
        run.fleet.wait_for(
            lambda: time.sleep(0.5) or alerts() > before, "an alert while the database is away"
        )
    finally:
        run.postgres.start()
    return True


def registry_outage(run):
    """Meanwhile the monitors change to a schema that no worker has seen, and a worker restarts."""
    schema = json.loads(current_file(VitalsSample).read_text()) | {"doc": f"Sent from {time.time_ns()} on."}
    registry = SchemaRegistryClient({"url": run.registry.url})
    schema_id = registry.register_schema(f"monitors-{time.time_ns()}", Schema(json.dumps(schema), "AVRO"))
    run.gate.open = False
    try:
        run.load.sample_header = b"\0" + schema_id.to_bytes(4)
        run.fleet.kill(run.rng.choice(run.fleet.workers))
        run.fleet.start()
        time.sleep(SESSION_TIMEOUT_S + run.rng.uniform(2, 4))
    finally:
        run.gate.open = True
    return True


def restart_on_compacted_changelog(run):
    def compacted():
        time.sleep(0.5)
        offsets = [
            r.offset()
            for r in records(run.cluster.broker, run.cluster.topics.changelog)
            if r.partition() == 0
        ]
        return offsets and len(offsets) <= max(offsets)

    run.fleet.wait_for(compacted, "compaction")
    return [run.fleet.start() for _ in run.fleet.kill_all()]


def restart_on_empty(field, run):
    async def delete():
        async with admin_client(run.cluster) as admin:
            await admin.delete_topics([topic := getattr(run.cluster.topics, field)])
            while topic in await admin.list_topics():
                await asyncio.sleep(0.1)

    wait_until_in_sync(run.kafka)
    workers = run.fleet.kill_all()
    asyncio.run(delete())
    run.create_topics(run.cluster)
    run.lost_state = True
    return [run.fleet.start() for _ in workers]


def _rebuilt(run):
    """Whether the scorers have committed all that they had to redo after their state was lost."""
    if not run.lost_state:
        return True
    names = run.cluster.topics
    stamps = [r for r in records(run.cluster.broker, names.changelog) if r.key() == b"complete"]
    if len(stamps) < run.partitions:
        return False
    committed = committed_offsets(
        run.cluster, "scorer", [TopicPartition(names.journal, r.partition()) for r in stamps]
    )
    if committed is None:
        return False
    return all(max(tp.offset, 0) >= int(stamp.value()) for tp, stamp in zip(committed, stamps, strict=True))


def committed_offsets(cluster, role, partitions):
    """None while the group's coordinator is moving, as it does when a broker comes or goes."""
    consumer = Consumer(_options(cluster.broker) | {"group.id": cluster.group(role)})
    try:
        return consumer.committed(partitions, timeout=30)
    except KafkaException as error:
        if error.args[0].code() in COORDINATOR_AWAY:
            return None
        raise
    finally:
        consumer.close()


def upgrade_bundle(run):
    """One worker at a time, the first of them dying with an alert just sent."""
    run.fleet.wait_for(lambda: _rebuilt(run), "any rebuild, during which workers refuse other bundles")
    old, run.fleet.arguments = list(run.fleet.workers), run.upgraded_arguments
    kill_at("scorer after alerts", run)
    for worker in old:
        if worker in run.fleet.workers:
            run.rng.choice([run.fleet.kill, run.fleet.stop])(worker)
            run.fleet.start()
            time.sleep(run.rng.uniform(1, 5))
    return True


FAULTS = {
    **{f"kill {step}": partial(kill_at, step) for step in STEPS},
    **{f"pause {step}": partial(pause_at, step) for step in STEPS},
    "join or leave": join_or_leave,
    "kill a broker": kill_broker,
    "kill all brokers": kill_all_brokers,
    "move leaders": move_leaders,
    "database outage": database_outage,
    "registry outage": registry_outage,
    "compacted changelog": restart_on_compacted_changelog,
    "empty changelog": partial(restart_on_empty, "changelog"),
    "empty checkpoints": partial(restart_on_empty, "matching"),
    "upgrade": upgrade_bundle,
}


def draw(rng, count):
    """A run's faults. An empty changelog comes before the upgrade, or workers would refuse it."""
    kills, pauses = (
        rng.sample([f"{verb} {step}" for step in STEPS], len(STEPS)) for verb in ("kill", "pause")
    )
    rare = ["kill a broker", "move leaders", "kill a broker", "empty checkpoints", "kill all brokers"]
    names = [
        kills.pop(), "upgrade", pauses.pop(), "join or leave", "database outage", "empty changelog",
        "compacted changelog", rng.choice(rare), "registry outage", "join or leave", *pauses[:2],
    ]  # fmt: skip
    names = [*names, *kills, *pauses, *rare] * (count // len(FAULTS) + 1)
    names = rng.sample(names[:count], count)
    ordered = iter(sorted(name for name in names if name in ("empty changelog", "upgrade")))
    return [next(ordered) if name in ("empty changelog", "upgrade") else name for name in names]
