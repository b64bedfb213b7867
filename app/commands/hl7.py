"""periop hl7"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, FileBinaryRead, Option, Typer

from .flags.common import Broker, Json, SettingsFile, TlsCert, TlsKey
from .simulate import CorrectionShare, LateShare, OperationCount, SimulationSeed, Speed, TheatreCount

if TYPE_CHECKING:
    from contextlib import AbstractAsyncContextManager

    from ...feeds.hl7.sender import Sender
    from ...feeds.hl7.site import Site

app = Typer(name="hl7", help="Take HL7 v2 feeds in.", no_args_is_help=True)

Files = Annotated[
    list[FileBinaryRead], Argument(help="Each holds one or more messages. - is standard input.")
]
SiteFile = Annotated[
    Path | None, Option("--site", envvar="PERIOP_SITE", exists=True, dir_okay=False, help="The site file.")
]
Timezone = Annotated[
    str | None, Option(help="An IANA zone, for times with no offset in feeds that name none.")
]
Host = Annotated[str, Option(help="The listener's address.")]
Port = Annotated[int, Option(envvar="PERIOP_HL7_PORT", min=0, max=65_535, help="The listener's port.")]
TlsCa = Annotated[Path | None, Option(exists=True, help="Use TLS, and trust this authority (PEM).")]


@app.command()
def parse(files: Files, timezone: Timezone = None, site_file: SiteFile = None) -> None:
    """Print the events that messages give, as JSON lines, and say what was skipped. Nothing is sent."""
    import sys

    from ...streams.kafka.wall_clock import wall_clock
    from ..display.dry_run import dry_run

    texts = ((file.name, file.read()) for file in files)
    refused = dry_run(texts, _site(site_file, timezone), wall_clock(), out=sys.stdout, err=sys.stderr)
    if refused:
        raise Exit(1)


@app.command()
def listen(
    site_file: SiteFile = None,
    timezone: Timezone = None,
    host: Annotated[str, Option(help="Beyond loopback, it needs --allow or --tls-client-ca.")] = "127.0.0.1",
    port: Port = 2575,
    allow: Annotated[list[str] | None, Option(help="A sender's address or network. May repeat.")] = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_client_ca: Annotated[Path | None, Option(exists=True, help="Demand certificates from it.")] = None,
    max_connections: Annotated[int, Option(min=1, help="Senders connected at once.")] = 512,
    max_frame_bytes: Annotated[int, Option(min=1_024, max=8 * 2**20, help="The largest message.")] = 2**20,
    kafka_timeout: Annotated[float, Option(min=0.1, help="Seconds before a sender is told to retry.")] = 5,
    accept_test_data: Annotated[
        bool, Option("--accept-test-data", help="Take messages whose MSH-11 is T or D. Not for production.")
    ] = False,
    metrics_port: Annotated[
        int | None, Option(min=0, max=65_535, help="Serve Prometheus metrics on this port.")
    ] = None,
    broker: Broker = None,
    settings_file: SettingsFile = None,
) -> None:
    """Serve MLLP, and acknowledge each message once Kafka has its events."""
    import asyncio

    from ...feeds.hl7 import listener
    from ..service.logs import log_as_json
    from ..service.signals import stop_on_signals
    from ..service.tls import server_tls
    from ..settings import Settings

    log_as_json()
    listener_settings = listener.ListenerSettings(
        host=host,
        port=port,
        allow=listener.networks(allow or []),
        tls=server_tls(tls_cert, tls_key, tls_client_ca),
        max_connections=max_connections,
        max_frame_bytes=max_frame_bytes,
        kafka_timeout_s=kafka_timeout,
        accept_test_data=accept_test_data,
    )
    cluster = Settings.load(settings_file, broker=broker).cluster()
    site = _site(site_file, timezone)

    async def serve() -> None:
        await listener.listen(cluster, site, listener_settings, metrics_port, stop_on_signals())

    asyncio.run(serve())


@app.command()
def send(files: Files, host: Host = "127.0.0.1", port: Port = 2575, tls_ca: TlsCa = None) -> None:
    """Send messages to a listener, and print its answers."""
    import asyncio

    from ...feeds.hl7.message import split_messages
    from ...feeds.hl7.mllp import AckCode
    from ..display.display_text import printable

    async def send_all() -> bool:
        all_accepted = True
        async with _sender(host, port, tls_ca) as sender:
            for file in files:
                messages = list(split_messages(file.read()))
                if not messages:
                    print(f"{file.name} holds no message")
                    all_accepted = False
                acks = await sender.send(messages)
                for number, (code, text) in enumerate(acks, 1):
                    answer = f"{code.name.lower().replace('_', ' ')} {text}".strip()
                    print(printable(f"{file.name}, message {number}: {answer}"))
                    if code is not AckCode.ACCEPTED:
                        all_accepted = False
        return all_accepted

    if not asyncio.run(send_all()):
        raise Exit(1)


@app.command()
def simulate(
    operations: OperationCount = 20,
    seed: SimulationSeed = 1,
    theatres: TheatreCount = 8,
    speed: Speed = "1",
    sample_period: Annotated[float, Option(help="Seconds between monitor messages, 1 to 60.")] = 10,
    late_share: LateShare = 0.15,
    correction_share: CorrectionShare = 0.04,
    host: Host = "127.0.0.1",
    port: Port = 2575,
    tls_ca: TlsCa = None,
    as_json: Json = False,
) -> None:
    """Simulate a theatre suite, and send it to a listener as test messages."""
    import asyncio
    import json

    from ...feeds.hl7.simulated_messages import hospital_stream
    from ...feeds.simulator.suite import DEFAULT_START, Suite
    from ...feeds.stream import parse_speed
    from ...streams.kafka.wall_clock import wall_clock

    suite = Suite(
        operations=operations,
        seed=seed,
        theatres=theatres,
        start=DEFAULT_START,
        sample_period_s=sample_period,
        late_share=late_share,
        correction_share=correction_share,
    )
    pace = parse_speed(speed)
    suite = suite.timed_for(pace, wall_clock())

    async def send_suite() -> int:
        async with _sender(host, port, tls_ca) as sender:
            return await sender.send_stream(hospital_stream(suite, wall_clock()), pace, suite.start)

    sent = asyncio.run(send_suite())
    summary = f"sent {sent:,} messages of {operations:,} simulated operations"
    print(json.dumps({"operations": operations, "messages": sent}) if as_json else summary)


def _site(file: Path | None, timezone: str | None) -> "Site":
    """How to read this hospital's messages: by its site file, or by the defaults if there is none."""
    from ...feeds.hl7.site import Site
    from ..settings import read_toml

    return Site(read_toml(file, dict[str, Any]) if file else None, timezone)


def _sender(host: str, port: int, tls_ca: Path | None) -> "AbstractAsyncContextManager[Sender]":
    """A connection to a listener, over TLS if there is an authority to trust."""
    import ssl

    from ...feeds.hl7.sender import Sender

    return Sender.open(host, port, ssl.create_default_context(cafile=tls_ca) if tls_ca else None)
