"""Where the Kafka cluster is, how to log in to it, and what periop's topics are called."""

import ssl
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ...schemas.outcomes import topic_of
from ...schemas.outputs import AlertEvent, GraphNode, Output, RiskEvent
from ...schemas.record import InvalidInput
from ...schemas.wire import SINGLE_OBJECT, Framing


@dataclass(frozen=True)
class Topics:
    """The name of each of periop's topics."""

    vitals: str
    his: str
    journal: str
    changelog: str
    pain_risk: str
    surgical_risk: str
    alerts: str
    audit: str
    """Notices, setups, bundles and shadow scores: archived, but not for consumers."""
    graph: str
    """One partition, so that an offset is a version."""
    unmatched: str
    """Checked inputs that name no operation, on their way to one. One partition."""
    matching: str
    """The matcher's checkpoints. One partition, compacted."""
    pins: str
    """What must never change under the stored state: the journal's identity, the key's fingerprint."""
    dead_letters: str

    @classmethod
    def named(cls, prefix: str = "periop", **names: str) -> "Topics":
        """The default names under a prefix, such as `periop.pain-risk`, except those given in `names`."""
        defaults = {name: f"{prefix}.{name.replace('_', '-')}" for name in cls.__dataclass_fields__}
        return cls(**defaults | names)

    def read_by(self) -> dict[str, tuple[str, ...]]:
        """What each stage consumes, in the order that records flow."""
        outputs = self.pain_risk, self.surgical_risk, self.alerts, self.audit, self.graph, self.dead_letters
        return {
            "sequencer": (self.vitals, self.his),
            "matcher": (self.unmatched,),
            "scorer": (self.journal,),
            "sink": (self.journal, *outputs),
        }

    def of(self, event: Output) -> str:
        """The topic that this output is published on."""
        if isinstance(event, RiskEvent) and not event.shadow:
            return str(getattr(self, topic_of(event.outcome)))
        if isinstance(event, GraphNode):
            return self.graph
        return self.alerts if isinstance(event, AlertEvent) else self.audit


@dataclass(frozen=True)
class Tls:
    """The files for a TLS connection to the brokers.

    The server's certificate and name are always checked. With `cert_file`, TLS is mutual.
    """

    ca_file: Path | None = None
    """By default, the system's authorities."""
    cert_file: Path | None = None
    key_file: Path | None = None
    key_password: str | None = field(default=None, repr=False)

    @cache  # noqa: B019 - a process has one or two
    def context(self) -> ssl.SSLContext:
        """The SSL context made from these files, which are read only once."""
        loading = f"the authorities in {self.ca_file}"
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            if self.cert_file:
                loading = f"{self.cert_file} with its key and key_password"
                # With no password at all, OpenSSL would ask for one on the terminal.
                context.load_cert_chain(self.cert_file, self.key_file, self.key_password or "")
        except OSError as error:
            raise InvalidInput("bad-setting", f"cannot load {loading} as PEM: {error}") from None
        return context


@dataclass(frozen=True)
class Login:
    """SASL credentials for the brokers."""

    mechanism: str
    username: str
    password: str = field(repr=False)


@dataclass(frozen=True)
class Cluster:
    """All that a client needs to reach one deployment of periop on Kafka."""

    broker: str
    """host:port, or several with commas between."""
    prefix: str = "periop"
    """Of topics and consumer groups."""
    topic_names: dict[str, str] = field(default_factory=dict)
    framing: Framing = SINGLE_OBJECT
    """For inputs, risks and alerts. Internal topics and the archive are always single-object."""
    tls: Tls | None = None
    login: Login | None = None

    @property
    def topics(self) -> Topics:
        return Topics.named(self.prefix, **self.topic_names)

    def group(self, role: str) -> str:
        """The consumer group of the stage with this role."""
        return f"{self.prefix}.{role}"

    def client_options(self) -> dict[str, Any]:
        """Keyword arguments for every aiokafka client."""
        transport = "SSL" if self.tls else "PLAINTEXT"
        options: dict[str, Any] = {
            "bootstrap_servers": self.broker.split(","),
            "client_id": "periop",
            "security_protocol": f"SASL_{transport}" if self.login else transport,
        }
        if self.tls:
            options["ssl_context"] = self.tls.context()
        if self.login:
            options["sasl_mechanism"] = self.login.mechanism
            options["sasl_plain_username"] = self.login.username
            options["sasl_plain_password"] = self.login.password
        return options
