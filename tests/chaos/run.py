"""One seed: load and faults, then the same inputs without faults, then the checker."""

import asyncio
import dataclasses
import random
import time
import uuid
from contextlib import ExitStack, contextmanager

from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource
from msgspec.structs import replace

from periop.app.service.connections import RegistrySettings
from periop.evaluation.replay.source import ReplaySource
from periop.evaluation.replay.verify import verify
from periop.models.bundle import Bundle
from periop.storage.archive import Archive
from periop.storage.database import connect
from periop.storage.statements import insert_new
from periop.storage.tables import metadata
from periop.streams.kafka.admin import create_topics
from periop.streams.kafka.cluster import Cluster
from support.services.kafka import Kafka
from support.services.postgres import new_database
from support.services.registry import Gate

from . import checker
from .faults import FAULTS, wait_until_in_sync
from .fleet import Fleet
from .load import Load, Sender

POLICY = "[outcomes.pain]\npersistence = 1\nquiet_s = 0\n"
"""Many alerts, for faults to fall among."""


def chaotic_kafka(folder, brokers):
    config = {
        "log.cleaner.backoff.ms": 1_000,
        "broker.session.timeout.ms": 5_000,
        "broker.heartbeat.interval.ms": 500,
    }
    return Kafka(folder, brokers, config | {"num.network.threads": 1, "num.io.threads": 2})


def _keep(database, file):
    """A copy of the archive beside the logs, for looking into a failure with `periop replay`."""
    source, copy = connect(database), Archive.open(f"sqlite:///{file}", create=True).engine
    with source.connect() as reading, copy.begin() as writing:
        for table in metadata.sorted_tables:
            insert_new(writing, table, reading.execute(table.select()).mappings().all())
    source.dispose(), copy.dispose()


class Run:
    """`kafka` and `postgres` are the servers themselves, which only the faults that strike them need.

    With a `registry`, inputs and outputs have Confluent's framing, and workers reach it through `gate`.
    """

    def __init__(
        self, seed, folder, broker, server_url, build="hurried", kafka=None, postgres=None, registry=None
    ):
        self.seed, self.rng = seed, random.Random(seed)
        self.kafka, self.postgres, self.registry, self.gate = kafka, postgres, registry, None
        self._folder, self._broker, self._server_url, self._build = folder, broker, server_url, build
        self._admin = AdminClient({"bootstrap.servers": broker, "log_level": 0})
        self.struck, self.lost_state, self.partitions = [], False, 3
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "policy.toml").write_text(POLICY)
        pain = Bundle.read("shipped:pain")
        Bundle.of(replace(pain.manifest, threshold=pain.manifest.threshold / 2), pain.files).write(
            folder / "upgrade"
        )
        common = ["--model", "shipped:death-30d", "--policy", folder / "policy.toml", "--model"]
        self.arguments, self.upgraded_arguments = [*common, "shipped:pain"], [*common, folder / "upgrade"]

    def play(self, faults, say=lambda line: None):
        with ExitStack() as stack:
            self.gate = self.registry and stack.enter_context(Gate(self.registry))
            self.cluster, database, self.fleet = stack.enter_context(self._site(self.arguments, self._build))
            self.fleet.start(), self.fleet.start()
            self.fleet.wait_ready()
            self.load = load = Load(self.cluster, self.seed)
            load.start()
            stack.callback(load.finish)
            for name in faults:
                began_s = time.monotonic()
                self.struck += [name] * bool(struck := FAULTS[name](self))
                say(f"  {name}: {f'{time.monotonic() - began_s:.0f} s' if struck else 'never reached'}")
                time.sleep(self.rng.uniform(0, 1))
                self.fleet.replace_dead()
            load.finish()
            acknowledged = load.sender.acknowledged
            drained = self._finish(self.fleet, database, acknowledged)
            for worker in list(self.fleet.workers):
                self.fleet.stop(worker)
            replay = verify(ReplaySource(database), sorted(load.operations), processes=1).figures()
            expected = self._fault_free_scores(acknowledged)
            verdict = checker.check(
                self._broker, self.cluster.topics, database, acknowledged, replay, expected
            )
        verdict.lost += [] if drained else ["the lag never drained, or an operation never closed"]
        verdict.wrong += (f"a worker failed: {failure}" for failure in self.fleet.failures)
        return verdict

    def create_topics(self, cluster):
        """With changelogs that compact within seconds."""
        if self.kafka:
            wait_until_in_sync(self.kafka)  # or topics would get fewer replicas
        asyncio.run(create_topics(cluster, self.partitions))
        quick = {"segment.ms": "5000", "min.cleanable.dirty.ratio": "0.01", "delete.retention.ms": "5000"}
        entries = [ConfigEntry(k, v, incremental_operation=AlterConfigOpType.SET) for k, v in quick.items()]
        names = cluster.topics.changelog, cluster.topics.matching
        resources = [ConfigResource("topic", name, incremental_configs=entries) for name in names]
        for done in self._admin.incremental_alter_configs(resources).values():
            done.result(120)

    @contextmanager
    def _site(self, arguments, build):
        cluster = Cluster(self._broker, f"chaos-{self.seed}-{uuid.uuid4().hex[:4]}")
        self.create_topics(cluster)
        settings = {"matching__hold_s": 1_200}
        if self.registry:
            settings |= {"registry__url": self.gate.url, "registry__auto_register": True}
            framing = RegistrySettings(url=self.registry.url, auto_register=True).framing(cluster.topics)
            cluster = dataclasses.replace(cluster, framing=framing)
        with (
            new_database(self._server_url) as database,
            Fleet(cluster, database, self._folder, arguments, build, **settings) as fleet,
        ):
            yield cluster, database, fleet
            _keep(database, self._folder / f"{build}.db")
        for done in self._admin.delete_topics(list(dataclasses.astuple(cluster.topics))).values():
            done.exception(120)

    def _finish(self, fleet, database, acknowledged):
        """Samples that no operation claims become dead letters only as their time runs out."""
        located = [item for item in acknowledged if item.input.kind == "located"]
        ticks = iter(range(200))

        def closed():
            time.sleep(0.2)
            sql = "SELECT DISTINCT operation_id FROM pain_risk WHERE trigger = 'CLOSED'"
            if len(checker.query(database, sql)) < len(self.load.operations):
                return False
            return next(ticks, None) is None or not checker.unaccounted(database, located)[0]

        try:
            fleet.drain()
            fleet.close_all(closed)
        except TimeoutError:
            return False
        return True

    def _fault_free_scores(self, acknowledged):
        with self._site(self.fleet.arguments, "released") as (cluster, database, fleet):
            sender = Sender(cluster)
            for item in acknowledged:
                sender.send(item.input)
            sender.flush()
            fleet.start()
            assert self._finish(fleet, database, []) and not fleet.failures, fleet.failures
            return checker.final_scores(database)
