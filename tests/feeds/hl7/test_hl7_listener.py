"""The listener on Apache Kafka, with python-hl7's MLLP client as the sender."""

import asyncio
import signal
import socket
import ssl
import subprocess
from contextlib import suppress
from dataclasses import replace
from urllib.request import urlopen

import hl7
import pytest
from hl7.client import MLLPClient

from periop.app.service.tls import server_tls
from periop.feeds.hl7.listener import ListenerSettings, networks
from periop.feeds.hl7.mllp import END, framed
from periop.schemas import wire
from periop.schemas.dead_letters import DeadLetter
from periop.schemas.record import InvalidInput
from periop.streams.kafka.admin import create_topics
from periop.streams.kafka.cluster import Cluster
from support.hospital import cuff, heart_rate, listener, listener_process, message, obx, oru, read
from support.services import free_port, wait_until
from support.services.kafka import Kafka
from support.services.workers import read_topic

MONITOR = oru(heart_rate(), control="M1")
LAB = oru(obx("718-7^^LN", 13, "g/dL"), order="L1", control="L1", patient="PID|||Zoë")


def records(cluster):
    topics = cluster.topics.vitals, cluster.topics.his
    return [wire.decode_any(record.value) for topic in topics for record in read_topic(cluster, topic)]


def letters(cluster):
    found = read_topic(cluster, cluster.topics.dead_letters)
    return [DeadLetter.read(record.key, record.value, record.headers, 0) for record in found]


def verdict(reply):
    ack = hl7.parse(reply.strip(b"\x0b\x1c\r"))
    return ack["MSA.1"], ack["MSA.2"]


def send(port, *messages):
    with MLLPClient("127.0.0.1", port) as client:
        return [verdict(client.send_message(data)) for data in messages]


def connect(port):
    connection = socket.create_connection(("127.0.0.1", port), timeout=120)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def replies(connection, count):
    data = b""
    with suppress(ConnectionError, ssl.SSLError):
        while data.count(END) < count and (more := connection.recv(65_536)):
            data += more
    return [verdict(reply) for reply in data.split(END)[:-1]]


def test_what_is_acknowledged_is_in_kafka(cluster):
    metrics = free_port()
    with listener_process(cluster, "--metrics-port", metrics, "--kafka-timeout", 60) as (_, port):
        skipped = message("NMD^N02", control="H"), oru(heart_rate(99), control="T", processing="T")
        assert send(port, MONITOR, LAB, *skipped) == [("AA", "M1"), ("AA", "L1"), ("AA", "H"), ("AA", "T")]
        assert records(cluster) == read(MONITOR).records + read(LAB).records
        with urlopen(f"http://127.0.0.1:{metrics}/metrics") as page:
            assert 'periop_hl7_skipped_total{reason="test-data"} 1.0' in page.read().decode()
    assert letters(cluster) == []


def test_retries_and_resent_cuff_readings_add_nothing_new(cluster):
    untimed = oru(heart_rate(60), sent="")
    old_cuff = cuff(120, 80, time="20240101115000")
    minutes = [oru(heart_rate(), *old_cuff, sent=f"20240101120{n}+0000", control=n) for n in range(3)]
    with listener(cluster) as served:
        send(served.port, LAB, untimed, *minutes)
        first = records(cluster)
        send(served.port, LAB, untimed, *minutes)
    assert len(first) == len(set(first)) == 6 and set(records(cluster)) == set(first)


def test_frames_may_share_a_packet_or_be_split_over_many(cluster):
    with listener(cluster) as served, connect(served.port) as connection:
        connection.sendall(framed(MONITOR) + b"\n" + framed(LAB))
        assert replies(connection, 2) == [("AA", "M1"), ("AA", "L1")]
        for byte in framed(oru(heart_rate(), "NTE|1||" + "x" * 70, control="S")):
            connection.sendall(bytes([byte]))
        connection.sendall(framed(oru(heart_rate(), "NTE|1||" + "x" * 70_000, control="B")))
        assert replies(connection, 2) == [("AA", "S"), ("AA", "B")]


def test_a_bad_frame_is_counted_kept_and_refused_and_the_next_is_taken(cluster):
    naive, huge = oru(heart_rate(), sent="202401011200", control="N"), oru("NTE|" + "x" * 9_000, control="B")
    partly = oru(heart_rate(), obx("718-7^^LN", 13, "g/mL"), control="P")
    with listener(cluster, max_frame_bytes=2_000) as served, connect(served.port) as connection:
        connection.sendall(b"noise\x0b" + LAB + b"\x1c\n")
        connection.sendall(b"".join(map(framed, [b"hello", huge, naive, LAB + LAB, partly, MONITOR])))
        assert replies(connection, 7) == [
            ("AE", "L1"), ("AE", ""), ("AE", "B"), ("AE", "N"), ("AE", "L1"), ("AA", "P"), ("AA", "M1"),
        ]  # fmt: skip
        assert served.counts["bad_frames", "unterminated"] == 1
    assert [(letter.reason, letter.value) for letter in letters(cluster)] == [
        ("unframed", b"noise"), ("unterminated", LAB), ("not-hl7", b"hello"), ("too-large", huge[:2_000]),
        ("naive-time", naive), ("batch", LAB + LAB), ("unknown-unit", partly),
    ]  # fmt: skip


def test_a_frame_that_never_ends_is_kept(cluster):
    with listener(cluster, stall_s=0.2) as served:
        with connect(served.port) as connection:
            connection.sendall(b"\x0b" + MONITOR)
            assert replies(connection, 1) == [("AE", "M1")]
            connection.sendall(b"\x0b" + LAB)
        wait_until(lambda: len(letters(cluster)) == 2, "the second dead letter")
    assert [letter.value for letter in letters(cluster)] == [MONITOR, LAB]


def test_senders_are_told_to_retry_while_kafka_is_away(tmp_path, cluster):
    with Kafka(tmp_path) as kafka:
        cluster, [broker] = replace(cluster, broker=kafka.address), kafka.brokers
        asyncio.run(create_topics(cluster, partitions=1))
        with listener(cluster, kafka_timeout_s=1) as served:

            def accepted(data):
                return send(served.port, data)[0][0] == "AA"

            wait_until(lambda: accepted(MONITOR), "the first delivery")
            broker.process.send_signal(signal.SIGSTOP)
            assert send(served.port, LAB) == [("AR", "L1")]
            broker.kill()
            assert send(served.port, LAB, message("NMD^N02", control="H")) == [("AR", "L1"), ("AA", "H")]
            broker.start()
            wait_until(lambda: accepted(LAB), "Kafka to come back")
        assert set(records(cluster)) == {*read(MONITOR).records, *read(LAB).records}


def test_the_listener_may_start_before_kafka():
    with listener(Cluster(f"127.0.0.1:{free_port()}"), kafka_timeout_s=0.2) as served:
        assert send(served.port, MONITOR, oru(heart_rate(), more="|||AL")) == [("AR", "M1"), ("CE", "1")]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"allow": networks(["127.0.0.2"])}, "not-allowed"), ({"max_connections": 1}, "too-many")],
)
def test_unwanted_connections_are_closed_unread(cluster, settings, reason):
    with listener(cluster, **settings) as served, connect(served.port), connect(served.port) as second:
        with suppress(ConnectionError):
            second.sendall(framed(MONITOR))
        assert replies(second, 1) == []
        assert served.counts["refused_connections", reason]
    assert records(cluster) == []


def test_only_loopback_is_open_to_all():
    assert ListenerSettings().host == "127.0.0.1"
    with pytest.raises(InvalidInput, match="--allow"):
        ListenerSettings("0.0.0.0")


def test_tls_can_demand_a_certificate(cluster, tmp_path):
    pem, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", pem, "-keyout", key], check=True, capture_output=True)
    anonymous, known = (ssl.create_default_context(cafile=pem) for _ in range(2))
    known.load_cert_chain(pem, key)

    def exchange(context):
        connection = connect(served.port)
        with context.wrap_socket(connection, server_hostname="127.0.0.1") if context else connection as link:
            with suppress(OSError):
                link.sendall(framed(MONITOR))
            return replies(link, 1)

    with listener(cluster, tls=server_tls(pem, key, pem)) as served:
        assert [exchange(context) for context in (None, anonymous, known)] == [[], [], [("AA", "M1")]]
    assert len(records(cluster)) == 1
