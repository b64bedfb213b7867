"""Clients that we did not write, on Apache Kafka and Apicurio Registry."""

import asyncio
import base64
import io
import json
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import avro.io
import avro.schema
import pytest
import trustme
from confluent_kafka import Producer
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from periop.app.settings import Settings
from periop.schemas import his, internal, wire
from periop.schemas.avsc import current_file
from periop.schemas.dead_letters import DeadLetter
from periop.schemas.journal import JournalEntry
from periop.schemas.outputs import RiskEvent
from periop.schemas.record import InvalidInput, as_datetime
from periop.schemas.vitals import VitalsSample
from periop.storage import tables
from periop.storage.archive import Archive
from periop.streams.publisher import Message
from support.services import Unavailable
from support.services.registry import HOME, Apicurio, Gate
from support.services.workers import PERIOP, WorkerProcess, environment, publish, read_topic, total_lag
from support.theatre import minute

THEIR_SAMPLE = {
    "type": "record",
    "name": "VitalsSample",
    "namespace": "org.hospital",
    "fields": [
        {"name": "battery", "type": "int"},
        {"name": "heart_rate", "type": "double"},
        {"name": "observed_at", "type": {"type": "long", "logicalType": "timestamp-micros"}},
        {"name": "operation_id", "type": "string"},
    ],
}


@pytest.fixture(scope="module")
def registry(tmp_path_factory, missing):
    try:
        with Apicurio(tmp_path_factory.mktemp("registry")) as running:
            yield running
    except Unavailable as why:
        missing(str(why))


@pytest.fixture
def client(registry):
    with SchemaRegistryClient({"url": registry.url}) as opened:
        yield opened


def framing(cluster, url, **more):
    return Settings(prefix=cluster.prefix, registry={"url": url, **more}).cluster().framing


def value_of(topic):
    return SerializationContext(topic, MessageField.VALUE)


def their_sample(at_min, operation="op"):
    at = as_datetime(minute(at_min))
    return {"battery": 9, "heart_rate": 70.0 + at_min % 5, "observed_at": at, "operation_id": operation}


def journalled(cluster):
    return [
        (r.partition, internal.decode(r.value, JournalEntry))
        for r in read_topic(cluster, cluster.topics.journal)
    ]


def sample_count(cluster):
    return sum(entry.samples.count for _, entry in journalled(cluster) if entry.samples)


def dead_letters(cluster):
    records = read_topic(cluster, cluster.topics.dead_letters)
    return [DeadLetter.read(r.key, r.value, r.headers, 0) for r in records]


def test_confluents_serializers_work_in_both_directions(cluster, database, registry, client):
    topics, env = cluster.topics, environment(cluster, registry__url=registry.url)
    refused = subprocess.run([*PERIOP, "registry", "check"], env=env, capture_output=True, text=True)
    assert refused.returncode and "run periop registry register" in refused.stderr
    subprocess.run([*PERIOP, "registry", "register"], env=env, check=True)
    assert client.get_compatibility(f"{topics.alerts}-value") == "FULL_TRANSITIVE"

    registered = {"auto.register.schemas": False}
    ours = AvroSerializer(client, current_file(VitalsSample).read_text(), conf=registered)
    events = AvroSerializer(client, current_file(his.HisEvent).read_text(), conf=registered)
    theirs = AvroSerializer(client, json.dumps(THEIR_SAMPLE))
    producer = Producer({"bootstrap.servers": cluster.broker})
    event = {
        "event_id": "in",
        "occurred_at": minute(0),
        "operation_id": "op",
        "milestone": {"step": "IN_ROOM"},
    }
    producer.produce(topics.his, events(event, value_of(topics.his)))
    for at in range(41):
        serializer, subject = (ours, topics.vitals) if at % 2 else (theirs, f"{cluster.prefix}.gateway")
        producer.produce(topics.vitals, serializer(their_sample(at), value_of(subject)), "op")
    unframed = wire.encode(VitalsSample(minute(1), "op"))[10:]
    for value in (unframed, b"\0\0\1\0\0" + unframed, b"\0\xff\xff\xff\xff" + unframed):
        producer.produce(topics.vitals, value)
    assert producer.flush(60) == 0
    with WorkerProcess(cluster, database, "--model", "shipped:pain", registry__url=registry.url) as worker:
        worker.drain()

    times = [at for _, e in journalled(cluster) if e.samples for at in e.samples.rows["at"].tolist()]
    assert sorted(times) == [minute(at) for at in range(41)]
    assert sorted(letter.reason for letter in dead_letters(cluster)) == ["not-avro", *["unknown-schema"] * 2]
    deserializer = AvroDeserializer(client)
    read = [deserializer(r.value, value_of(r.topic)) for r in read_topic(cluster, topics.pain_risk)]
    archived = Archive.open(database).events(tables.pain_risk, RiskEvent, ["op"])
    assert [(r["event_id"], r["probability"]) for r in read] == [
        (e.event_id, e.probability) for e in archived
    ]
    assert read[-1]["event_time"] == as_datetime(minute(40))


def test_apache_avro_reads_our_output_from_any_producers_input(cluster, registry):
    """One key lands on different partitions under different partitioners, and some senders have no key.

    The registry is here only because it brings Apache Avro's Java library.
    """
    senders = [
        {"partitioner": "murmur2_random", "compression.type": "lz4"},
        {"partitioner": "consistent_random", "compression.type": "zstd"},
        {"partitioner": "fnv1a", "compression.type": "snappy"},
        {"partitioner": "random", "compression.type": "gzip"},
    ]
    writer = avro.io.DatumWriter(avro.schema.parse(current_file(VitalsSample).read_text()))
    marker = b"\xc3\x01" + writer.writers_schema.fingerprint("CRC-64-AVRO")
    names = [f"op-{n}" for n in range(6)]
    for first, options in enumerate(senders):
        producer = Producer({"bootstrap.servers": cluster.broker, "linger.ms": 200, **options})
        for at in range(first, 41, len(senders)):
            for name in names:
                sample = {"observed_at": as_datetime(minute(at)), "operation_id": name, "heart_rate": 70.0}
                writer.write(sample, avro.io.BinaryEncoder(body := io.BytesIO()))
                producer.produce(cluster.topics.vitals, marker + body.getvalue(), name if first < 3 else None)
        assert producer.flush(60) == 0
    assert len({(r.key, r.partition) for r in read_topic(cluster, cluster.topics.vitals) if r.key}) > len(
        names
    )

    with WorkerProcess(
        cluster, None, "--role", "sequencer", "--role", "scorer", "--model", "shipped:pain"
    ) as worker:
        worker.wait_for(lambda: total_lag(cluster, ["sequencer", "matcher", "scorer"]) == 0, "the scores")
    assert len({(entry.operation_id, partition) for partition, entry in journalled(cluster)}) == len(names)
    assert sample_count(cluster) == 41 * len(names)

    schema = avro.schema.parse(current_file(RiskEvent).read_text())
    last = {}
    for record in (risks := read_topic(cluster, cluster.topics.pain_risk)):
        read = avro.io.DatumReader(schema).read(avro.io.BinaryDecoder(io.BytesIO(record.value[10:])))
        assert read["probability"] == wire.decode(record.value, RiskEvent).probability
        last[read["operation_id"]] = read["event_time"]
    assert last == dict.fromkeys(names, as_datetime(minute(40)))

    program = [Path(__file__).with_name("ReadSingleObject.java"), current_file(RiskEvent)]
    command = ["java", "-cp", f"{HOME}/lib/*", *program, *(record.value.hex() for record in risks)]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    assert [json.loads(line)["event_id"] for line in lines] == [
        wire.decode_any(r.value).event_id for r in risks
    ]


def test_a_registry_outage_delays_only_the_partition_that_needs_it(cluster, registry, client):
    topic = cluster.topics.vitals
    theirs = AvroSerializer(client, json.dumps(THEIR_SAMPLE))
    unseen = [Message(topic, None, theirs(their_sample(at), value_of("gateway")), 0) for at in range(5)]
    known = Message(topic, None, wire.encode(VitalsSample(minute(0), "other", heart_rate=70)), 1)
    with Gate(registry) as gate:
        options = {"registry__url": gate.url, "registry__auto_register": True}
        with WorkerProcess(cluster, None, "--role", "sequencer", **options) as worker:
            publish(cluster, [known])
            worker.wait_for(lambda: sample_count(cluster) == 1, "the first sample")
            gate.open = False
            publish(cluster, [*unseen, known])
            worker.wait_for(lambda: sample_count(cluster) == 2, "the other partition")
        # It stopped gracefully in the outage, and its successor starts in it.
        asked = len(gate.heard)
        with WorkerProcess(cluster, None, "--role", "sequencer", **options) as worker:
            worker.wait_for(lambda: len(gate.heard) > asked + 1, "it to ask twice")
            gate.open = True
            worker.wait_for(lambda: total_lag(cluster, ["sequencer"]) == 0, "the lag to drain")
    assert sample_count(cluster) == 7
    assert dead_letters(cluster) == []


def test_a_writers_schema_may_refer_to_others(cluster, registry, client):
    fields = [{"name": "score", "type": "float"}]
    pain = json.dumps({"type": "record", "name": "x.PainScore", "fields": fields})
    client.register_schema(subject := f"{cluster.prefix}.pain", Schema(pain, "AVRO"))
    fields = [
        {"name": n, "type": t}
        for n, t in (("event_id", "string"), ("occurred_at", "long"), ("pain", "x.PainScore"))
    ]
    event = json.dumps({"type": "record", "name": "x.HisEvent", "fields": fields})
    references = [SchemaReference("x.PainScore", subject, 1)]
    schema_id = client.register_schema(f"{cluster.prefix}.event", Schema(event, "AVRO", references))
    message = b"\0" + schema_id.to_bytes(4) + b"\2e\2" + b"\0\0\x80\x40"
    assert wire.decode_any(message, framing(cluster, registry.url)) == his.HisEvent.of(
        his.PainScore(4), "e", 1
    )


def test_workers_may_register_the_same_subjects_at_once(cluster, registry):
    workers = [framing(cluster, registry.url, auto_register=True) for _ in range(6)]
    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(asyncio.run, [worker.ready() for worker in workers]))
    reader = framing(cluster, registry.url)
    assert {reader.split(worker.header(RiskEvent))[0].kind for worker in workers} == {RiskEvent}


def test_a_wrong_address_is_an_outage_and_never_a_missing_schema(cluster, registry):
    with pytest.raises(InvalidInput) as raised:
        wire.decode_any(b"\0\0\0\0\1body", framing(cluster, registry.url + "/mistyped"))
    assert raised.value.reason == "registry-away"


@pytest.mark.parametrize(
    ("login", "header"),
    [
        ({"username": "u", "password": "p:q"}, b"Basic " + base64.b64encode(b"u:p:q")),
        ({"token": "opaque"}, b"Bearer opaque"),
    ],
)
def test_the_registry_is_reached_over_mutual_tls_with_credentials(cluster, registry, tmp_path, login, header):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    authority.issue_cert("periop").private_key_and_cert_chain_pem.write_to_path(
        cert_file := tmp_path / "me.pem"
    )
    with Gate(registry, context) as gate:
        options = {"auto_register": True, "subjects": "topic-record", **login}
        for partly in ({"ca_file": ca_file}, {"cert_file": cert_file}):
            with pytest.raises(InvalidInput, match="gave no answer"):
                framing(cluster, gate.url, **partly, **options).check()
        ids = framing(cluster, gate.url, ca_file=ca_file, cert_file=cert_file, **options).check()
    assert f"{cluster.topics.alerts}-periop.AlertEvent" in ids
    assert header in gate.heard[-1]
