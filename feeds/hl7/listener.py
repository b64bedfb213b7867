"""The MLLP server: who may connect, and for how long a frame may stall."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address, ip_network

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...schemas.record import InvalidInput
from ...streams.kafka.cluster import Cluster
from .intake import MessageIntake, Outbox
from .mllp import MAX_FRAME_BYTES, Deframer
from .site import Network, Site

log = logging.getLogger(__name__)

REPORT_EVERY_S = 60
_READ_BYTES = 65_536
_COUNTERS = {
    "messages": ("outcome", "Frames, by how they were answered."),
    "events": ("type", "Records that Kafka has taken."),
    "skipped": ("reason", "Rows and messages that gave no event."),
    "cautions": ("reason", "Doubts about rows that were used."),
    "bad_frames": ("reason", "Frames that could not be read. Their bytes are dead letters."),
    "refused_connections": ("reason", "Connections that were closed unread."),
}


@dataclass(frozen=True)
class ListenerSettings:
    """Where a listener binds, whom it admits, and its limits.

    An address beyond loopback is refused unless senders are limited, by address or by certificate.
    """

    host: str = "127.0.0.1"
    port: int = 2575
    allow: tuple[Network, ...] = ()
    tls: ssl.SSLContext | None = None
    max_connections: int = 512
    max_frame_bytes: int = MAX_FRAME_BYTES
    stall_s: float = 30
    """For the rest of a frame, a TLS handshake, or the sender to read its answers."""
    kafka_timeout_s: float = 5
    accept_test_data: bool = False

    def __post_init__(self) -> None:
        try:
            addresses = socket.getaddrinfo(self.host or None, self.port, flags=socket.AI_PASSIVE)
        except (OSError, UnicodeError):
            raise InvalidInput("bad-setting", f"--host {self.host!r} is no address or known name") from None
        exposed = not all(ip_address(address[4][0]).is_loopback for address in addresses)
        demands_certificates = self.tls and self.tls.verify_mode is ssl.CERT_REQUIRED
        if exposed and not (self.allow or demands_certificates):
            raise InvalidInput(
                "bad-setting",
                f"MLLP has no login, so anyone who can reach {self.host} could write to a patient's score: "
                "name the senders with --allow, or demand certificates with --tls-client-ca",
            )


def networks(texts: list[str]) -> tuple[Network, ...]:
    """Read the values of `--allow`. Each is an address or a network, or several with commas between."""
    try:
        return tuple(ip_network(part.strip(), strict=False) for text in texts for part in text.split(","))
    except ValueError as error:
        raise InvalidInput("bad-setting", f"--allow: {error}") from None


class Listener(Collector):
    """An MLLP server that publishes to Kafka. It is also the Prometheus collector of its own counts."""

    def __init__(self, cluster: Cluster, site: Site, settings: ListenerSettings) -> None:
        self.settings = settings
        self.port = settings.port
        self._outbox = Outbox(cluster, settings.kafka_timeout_s)
        self._intake = MessageIntake(site, self._outbox, accept_test_data=settings.accept_test_data)
        self.counts = self._intake.counts
        self._connections: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator["Listener"]:
        """Accept connections for the length of the block. Within it, `port` is the one that was bound."""
        server = await asyncio.start_server(
            self._admit, self.settings.host, self.settings.port, backlog=1_024
        )
        self.port = server.sockets[0].getsockname()[1]
        producer = asyncio.create_task(self._outbox.keep_open())
        try:
            yield self
        finally:
            server.close()
            # What is cut short here was not acknowledged, so its sender still has it.
            tasks = [producer, *self._connections]
            for _ in range(2):  # a producer's first answer to this is to wait for Kafka
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=self.settings.kafka_timeout_s)

    def collect(self) -> Iterator[Metric]:
        """The counts and the number of open connections, for Prometheus."""
        counts = dict(self.counts)
        for name, (label, description) in _COUNTERS.items():
            family = CounterMetricFamily(f"periop_hl7_{name}", description, labels=[label])
            for (counted, value), total in counts.items():
                if counted == name:
                    family.add_metric([value], total)
            yield family
        yield GaugeMetricFamily("periop_hl7_connections", "Senders connected now.", len(self._connections))

    def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Start a task for a new connection, unless its address is not allowed or there are too many."""
        settings = self.settings
        peer = (writer.get_extra_info("peername") or ["::"])[0]
        if settings.allow and not any(ip_address(peer) in network for network in settings.allow):
            self._refuse(writer, peer, "not-allowed")
        elif len(self._connections) >= settings.max_connections:
            self._refuse(writer, peer, "too-many")
        else:
            task = asyncio.create_task(self._serve_connection(reader, writer, peer))
            self._connections.add(task)
            task.add_done_callback(self._connections.discard)

    def _refuse(self, writer: asyncio.StreamWriter, peer: str, reason: str) -> None:
        """Drop a connection unread, and count it."""
        self.counts["refused_connections", reason] += 1
        if self.counts["refused_connections", reason].bit_count() == 1:  # ever more rarely
            log.warning("refused a connection from %s: %s", peer, reason)
        writer.transport.abort()

    async def _serve_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: str
    ) -> None:
        """See one connection through from TLS to its close. A frame left unfinished is a dead letter."""
        # A monitor that loses power never closes its connection.
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if self.settings.tls:
            try:
                await writer.start_tls(self.settings.tls, ssl_handshake_timeout=self.settings.stall_s)
            except OSError:
                return self._refuse(writer, peer, "tls")
        deframer = Deframer(self.settings.max_frame_bytes)
        try:
            with suppress(OSError):
                await self._answer_frames(reader, writer, deframer, peer)
            unfinished = deframer.flush()
            if unfinished:
                await self._intake.answer(unfinished, peer)
        finally:
            writer.close()

    async def _answer_frames(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, deframer: Deframer, peer: str
    ) -> None:
        """Read and answer frames until the sender closes. Only a frame that has begun can time out."""
        while True:
            try:
                async with asyncio.timeout(self.settings.stall_s if deframer.in_mid_frame else None):
                    data = await reader.read(_READ_BYTES)
                if not data:
                    return
                frames = deframer.feed(data)
            except TimeoutError:
                if reader.exception():  # the connection's own timeout, not ours
                    raise
                frames = deframer.flush()
            if frames:
                writer.write(await self._intake.answer(frames, peer))
                if writer.transport.get_write_buffer_size():
                    await asyncio.wait_for(writer.drain(), self.settings.stall_s)


async def listen(
    cluster: Cluster, site: Site, settings: ListenerSettings, metrics_port: int | None, stop: asyncio.Event
) -> None:
    """Serve until `stop` is set, and log the counts every minute."""
    async with Listener(cluster, site, settings).serving() as listener:
        if metrics_port is not None:
            registry = CollectorRegistry()
            registry.register(listener)
            start_http_server(metrics_port, settings.host, registry)
        log.info(
            "listening for MLLP%s on %s:%d", " over TLS" if settings.tls else "", settings.host, listener.port
        )
        reported = listener.counts.copy()
        while not stop.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), REPORT_EVERY_S)
            new_counts = listener.counts - reported
            if new_counts:
                parts = (
                    f"{counted} {label}: {total}" for (counted, label), total in sorted(new_counts.items())
                )
                log.info(", ".join(parts))
                reported += new_counts
