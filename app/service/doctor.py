"""Everything that a worker depends on, looked at without changing any of it."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path

from sqlalchemy import text

from ...models.bundle import Bundle
from ...models.model import Identity
from ...schemas.outputs import Provenance
from ...schemas.record import InvalidInput
from ...schemas.registry import Registry
from ...storage.database import archive_format, connect
from ...storage.pins import Pins, key_pin, pinned_in, refuse_changes
from ...streams.engine import AlertPolicy
from ...streams.kafka.admin import reader, retry_transient
from ...streams.kafka.cluster import Cluster
from ...streams.kafka.hooks.metadata import layout_of
from ...streams.operating.fingerprints import check_pins, present_pins
from ...streams.operating.topic_checks import Finding, Level, inspect_topics
from ..display.errors import explain
from ..settings import Settings, read_toml

OLDEST_POSTGRESQL = 13
KAFKA_TIMEOUT_S = 30.0

_WHEN_SOUND = {
    "topics": "all are there",
    "partitions": "each changelog matches its topic",
    "retention": "state is compacted, and the rest is kept long enough",
    "replication": "as safe as the number of brokers allows",
}
"""What each check of the topics reports when it finds nothing amiss."""


class Examination:
    """Runs every check as it is constructed, and holds the `findings`. One that fails stops no other."""

    def __init__(self, settings: Settings, bundles: Sequence[str], policy: Path | None) -> None:
        self.findings: list[Finding] = []
        self._settings = settings
        self._key: bytes | None = None
        self._present: Pins = {}
        """What a worker would pin if it started now, as far as the checks have learnt it."""
        with self._checking("key"):
            self._key = settings.key()
            self._present = key_pin(self._key)
            self._ok("key", "a pseudonym key is set")
        with self._checking("settings"):
            settings.engine_settings()
            settings.matching_settings()
        with self._checking("broker", "check that Kafka is up, and that --broker and the login are right"):
            asyncio.run(asyncio.wait_for(self._kafka(settings.cluster()), KAFKA_TIMEOUT_S))
        with self._checking("registry"):
            self._registry()
        with self._checking("database", "check that it is up, and that --database is right"):
            self._database()
        identities = self._bundles(bundles)
        with self._checking("policy"):
            self._policy(read_toml(policy, AlertPolicy) if policy else AlertPolicy(), identities)

    @contextmanager
    def _checking(self, check: str, fix: str = "") -> Iterator[None]:
        """Record an error in the block as a fault of this check, unless the fault is periop's own."""
        try:
            yield
        except InvalidInput as fault:  # its message ends with the fix
            self.findings.append(Finding(check, "fault", fault.message))
        except Exception as error:
            message = explain(error)
            if message is None:
                raise
            self.findings.append(Finding(check, "fault", message, fix))

    def _ok(self, check: str, detail: str) -> None:
        self.findings.append(Finding(check, "ok", detail))

    async def _kafka(self, cluster: Cluster) -> None:
        """Check that the brokers answer, then their topics, and the pins if every topic is there."""
        async with reader(cluster) as consumer:
            layout = await retry_transient(lambda: layout_of(consumer, astuple(cluster.topics)))
        self._ok("broker", f"{layout.brokers} at {cluster.broker}")
        found = await inspect_topics(cluster, layout)
        for check, sound in _WHEN_SOUND.items():
            amiss = [finding for finding in found if finding.check == check]
            if amiss or layout.topics:
                self.findings += amiss or [Finding(check, "ok", sound)]
        self._present = present_pins(cluster, layout, self._key)
        if len(layout.topics) == len(astuple(cluster.topics)):
            with self._checking("pins"):
                pinned = await check_pins(cluster, self._present)
                if pinned:
                    self._ok("pins", "the key and the journal are those of the stored state")
                else:
                    self._ok("pins", "no worker has run yet")

    def _registry(self) -> None:
        """Check that the schema registry, if one is named, has periop's schemas. None is registered."""
        read_only = self._settings.registry.model_copy(update={"auto_register": False})
        framing = read_only.framing(self._settings.cluster().topics)
        if isinstance(framing, Registry):
            self._ok("registry", f"{framing.url} has periop's schemas for {len(framing.check())} subjects")
        else:
            self._ok("registry", "none is named: messages use Avro's single-object encoding")

    def _database(self) -> None:
        """Check the database's version and settings, and that the archive's pins agree with the rest."""
        engine = connect(self._settings.database_url())
        with engine.connect() as connection:
            major, minor = (connection.dialect.server_version_info or (0, 0))[:2]
            found = archive_format(connection)
            state = f"archive format {found}" if found else "no archive yet: the sink will create it"
            if engine.dialect.name == "sqlite":
                detail = f"SQLite {major}.{minor}, {state}; it serves one machine only"
                self.findings.append(Finding("database", "warning", detail, "use PostgreSQL for live work"))
            elif int(major) < OLDEST_POSTGRESQL:
                fix = f"upgrade to {OLDEST_POSTGRESQL} or later"
                self.findings.append(Finding("database", "fault", f"PostgreSQL {major} is too old", fix))
            else:
                self._ok("database", f"PostgreSQL {major}.{minor}, {state}")
                for query, level, harm, fix in _DATABASE_TRAPS:
                    if connection.scalar(text(f"SELECT {query}")):
                        self.findings.append(Finding("database", level, harm, fix))
        with self._checking("pins"):
            refuse_changes(pinned_in(engine), self._present, "the archive")

    def _bundles(self, paths: Sequence[str]) -> list[Identity]:
        """Check that each bundle loads and has an outcome to itself. Returns those that pass."""
        if not paths:
            self.findings.append(Finding("bundles", "warning", "none was checked", "name them with --model"))
        outcomes: dict[str, Identity] = {}
        for path in paths:
            with self._checking("bundles"):
                identity = Bundle.read(path).model().identity
                detail = f"{path}: {identity.outcome} by {identity.method}, digest {identity.digest[:12]}"
                if identity.outcome in outcomes:
                    raise InvalidInput(
                        "bad-bundle", f"{detail} is a second for its outcome: run it with --shadow"
                    )
                outcomes[identity.outcome] = identity
                if identity.provenance is Provenance.SIMULATED:
                    detail += ", is trained on simulated data and says nothing of real patients"
                    self.findings.append(Finding("bundles", "warning", detail, "train one with periop train"))
                else:
                    self._ok("bundles", f"{detail}, trained on {identity.provenance.lower()} data")
        return list(outcomes.values())

    def _policy(self, policy: AlertPolicy, identities: Sequence[Identity]) -> None:
        """Report the levels at which the policy would alert for each bundle."""
        for identity in identities:
            levels = policy.levels(identity.outcome, identity.threshold)
            detail = (
                f"raised at {levels.threshold:g}, escalated at {levels.escalate_at:g}, "
                f"cleared below {levels.clear_below:g}"
            )
            self._ok("policy", f"{identity.outcome}: {detail if levels.phases else 'never an alert'}")


_DATABASE_TRAPS: tuple[tuple[str, Level, str, str], ...] = (
    (
        "current_setting('transaction_read_only') = 'on'",
        "fault",
        "it is read-only",
        "point --database at the primary",
    ),
    (
        "NOT has_schema_privilege(current_schema(), 'CREATE')",
        "warning",
        "this role cannot create tables, which setting up or upgrading the archive needs",
        "grant it CREATE on the schema",
    ),
    (
        "current_setting('synchronous_commit') = 'off' OR current_setting('fsync') = 'off'",
        "warning",
        "a crash of the server can lose rows that the sink has already committed past",
        "turn synchronous_commit and fsync on",
    ),
    (
        "current_setting('server_encoding') <> 'UTF8'",
        "warning",
        "its encoding is not UTF-8, so some text cannot be stored",
        "create the database with ENCODING 'UTF8'",
    ),
)
"""Each is a condition in PostgreSQL's SQL, how grave it is when true, the harm that it does, and the fix."""
