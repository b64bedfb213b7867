"""Judges a run from outside: its own Kafka client, SQL and Avro reading, from the published schemas.

It imports nothing from periop. The replay that it is given is the one thing that the product computes.
"""

import json
import struct
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from io import BytesIO
from pathlib import Path

import fastavro
import psycopg
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition
from fastavro.schema import fingerprint, to_parsing_canonical_form
from msgspec import msgpack

SCHEMAS = Path(__file__).parents[2] / "schemas" / "avro"
JOURNAL_HEADER = b"\xc1pJ\1"
TOLERANCE = 1e-5
STANDARD_CHANNELS = 9


@dataclass
class Verdict:
    lost: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    events: int = 0
    repeats: int = 0


@cache
def _schemas():
    """By name, the newest version; by single-object header, any."""
    schemas = {}
    for file in sorted(SCHEMAS.glob("*.avsc")):
        schema = fastavro.parse_schema(json.loads(file.read_text()))
        header = b"\xc3\x01" + bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))
        schemas[file.name.partition(".")[0]] = schemas[header] = schema
    return schemas


def decode(value, kind=None):
    """`kind` says what to expect behind a registry's header."""
    schema, start = (_schemas()[kind], 5) if value[0] == 0 else (_schemas()[value[:10]], 10)
    return fastavro.schemaless_reader(BytesIO(value[start:]), schema)


def records(broker, topic):
    options = {
        "group.id": "checker",
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "log_level": 0,
    }
    consumer = Consumer({"bootstrap.servers": broker, "fetch.wait.max.ms": 20, **options})
    try:
        unread = set(consumer.list_topics(topic, timeout=60).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in unread])
        while unread:
            if (message := consumer.poll(120)) is None:
                raise TimeoutError(f"{topic} cannot be read to its end")
            if not message.error():
                yield message
            elif message.error().code() == KafkaError._PARTITION_EOF:
                unread.discard(message.partition())
    finally:
        consumer.close()


def query(database, sql):
    with psycopg.connect(database) as connection:
        return connection.execute(sql).fetchall()


def final_scores(database):
    sql = " UNION ALL ".join(
        f"SELECT payload FROM {table} WHERE trigger = 'CLOSED'" for table in ("pain_risk", "surgical_risk")
    )
    events = sorted((decode(payload) for (payload,) in query(database, sql)), key=lambda e: e["sequence"])
    return {(event["operation_id"], event["outcome"]): event for event in events}


def unaccounted(database, acknowledged):
    """Acknowledged inputs that the archive neither journals nor holds as a dead letter, and those that it
    holds as the wrong one of the two."""
    journalled = set()
    for (payload,) in query(database, "SELECT payload FROM journal"):
        _, _, samples, facts, *_ = msgpack.decode(payload.removeprefix(JOURNAL_HEADER))
        journalled |= {(topic, partition, offset) for topic, partition, offset, _ in facts}
        if samples:
            topic, _, _, packed, extra_channels, _ = samples
            rows = struct.iter_unpack(f"<qqi{4 * (STANDARD_CHANNELS + len(extra_channels))}x", packed)
            journalled |= {(topic, partition, offset) for _, offset, partition in rows}
    letters = query(database, "SELECT topic, partition, source_offset, reason, value FROM dead_letters")
    refused = {letter[:3]: letter[3:] for letter in letters}
    lost, wrong = [], []
    for topic, partition, offset, item in acknowledged:
        place = topic, partition, offset
        if place not in journalled and place not in refused:
            lost.append(f"the {item.kind} input at {place} is not accounted for")
        elif item.kind == "bad" and (place in journalled or (refused[place][1] or b"") != item.value):
            wrong.append(f"the bad input at {place} was not kept, as it came, among the dead letters")
        elif item.kind == "named" and place in refused:
            wrong.append(f"the good input at {place} was refused as {refused[place][0]}")
    return lost, wrong


def check(broker, topics, database, acknowledged, replay, fault_free_scores):
    verdict = Verdict(*unaccounted(database, acknowledged))
    archived = {
        (name, offset): payload
        for name, offset, payload in query(
            database, "SELECT operation_id, journal_offset, payload FROM journal"
        )
    }
    for record in records(broker, topics.journal):
        if archived.pop((record.key().decode(), record.offset()), None) != record.value():
            verdict.lost.append(f"journal entry {record.partition()}@{record.offset()} is not in the archive")
    verdict.wrong += (f"the archive has a journal entry {key} that Kafka lacks" for key in archived)

    _check_events(verdict, broker, topics.pain_risk, database, ["pain_risk"], "RiskEvent")
    _check_events(verdict, broker, topics.surgical_risk, database, ["surgical_risk"], "RiskEvent")
    _check_events(verdict, broker, topics.audit, database, ["notices", "setups", "shadow_risk"])
    courses = defaultdict(list)
    alerts = _check_events(verdict, broker, topics.alerts, database, ["alerts"], "AlertEvent")
    for alert in sorted(alerts, key=lambda alert: alert["sequence"]):
        courses[alert["alert_id"]].append(alert["state"])
    for alert_id, course in courses.items():
        if course not in (["RAISED", "CLEARED"], ["RAISED", "ESCALATED", "CLEARED"]):
            verdict.wrong.append(f"alert {alert_id} went {course}")

    difference = f"a replay differs, first at {replay['first_difference']}"
    verdict.lost += [f"{difference} or lacks its end"] * (replay["missing"] + replay["pending"])
    verdict.wrong += [difference] * (replay["different"] + replay["extra"] + len(replay["missing_bundles"]))

    scores = final_scores(database)
    for key in sorted(scores.keys() | fault_free_scores.keys()):
        if not _same_score(got := scores.get(key), wanted := fault_free_scores.get(key)):
            verdict.wrong.append(
                f"the final score of {key} is {_brief(got)}, and without faults {_brief(wanted)}"
            )
    return verdict


def _check_events(verdict, broker, topic, database, tables, kind=None):
    published = {}
    for record in records(broker, topic):
        event = decode(record.value(), kind)
        if "event_id" in event:
            verdict.repeats += event["event_id"] in published
            if published.setdefault(event["event_id"], event) != event:
                verdict.wrong.append(f"{published[event['event_id']]} was repeated as {event}")
    verdict.events += len(published)
    archived = defaultdict(list)
    for table in tables:
        for event_id, payload in query(database, f"SELECT event_id, payload FROM {table}"):
            archived[event_id].append(decode(payload))
    for event_id in published.keys() | archived.keys():
        if not archived[event_id]:
            verdict.lost.append(f"event {event_id} of {topic} is not in the archive")
        elif archived[event_id] != [published.get(event_id)]:
            verdict.wrong.append(f"the archive does not hold event {event_id} once, as {topic} has it")
    return published.values()


def _brief(score):
    return score and [
        score[name] for name in ("probability", "reason", "event_time", "missing", "stale", "bundle")
    ]


def _same_score(one, other):
    if not (one and other):
        return False
    (a, *rest_a), (b, *rest_b) = _brief(one), _brief(other)
    return rest_a == rest_b and (a == b or (None not in (a, b) and abs(a - b) <= TOLERANCE))
