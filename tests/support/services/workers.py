"""periop's workers as real processes, and the traffic to and from them."""

import asyncio
import os
import subprocess
import sys

from aiokafka import TopicPartition
from aiokafka.admin import NewTopic
from typer.testing import CliRunner

from periop.app.cli import app
from periop.app.display.errors import explain
from periop.streams.kafka.admin import admin_client, create_topics, reader
from periop.streams.kafka.hooks.metadata import partitions_of
from periop.streams.publisher import Message, Publisher, input_message
from support.theatre import KEY

from . import wait_until

PERIOP = [sys.executable, "-m", "periop.app"]


def environment(cluster, database=None, **settings):
    """`settings` become PERIOP_* variables: `engine__silent_after_s=1` sets that engine setting."""
    named = {"broker": cluster.broker, "prefix": cluster.prefix, "pseudonym_key": KEY.decode(), **settings}
    if database:
        named["database"] = database
    return os.environ | {f"PERIOP_{name.upper()}": str(value) for name, value in named.items()}


class WorkerProcess:
    """`with WorkerProcess(cluster, url, "--model", folder):` runs `periop run`, and stops it gracefully."""

    def __init__(self, cluster, database, *arguments, output=None, **settings):
        self.cluster = cluster
        self.process = subprocess.Popen(
            [*PERIOP, "run", *map(str, arguments)],
            env=environment(cluster, database, **settings),
            stdout=output,
            stderr=output,
        )
        self.killed = False

    def kill(self):
        self.killed = True
        self.process.kill()
        self.process.wait()

    def wait_for(self, condition, what, timeout_s=300):
        def check():
            assert self.process.poll() is None, f"the worker exited with {self.process.returncode}"
            return condition()

        return wait_until(check, what, timeout_s)

    def drain(self, timeout_s=300):
        """Wait until every input so far is journalled, scored and archived."""
        self.wait_for(lambda: total_lag(self.cluster) == 0, "the lag to drain", timeout_s)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        try:
            if not (self.killed or failure):
                self.process.terminate()
                assert self.process.wait(120) == 0
        finally:
            self.kill()


def command(cluster, database, *arguments, typed=None, **settings):
    """Run a periop command in this process. An error that is the user's comes back as its one line."""
    result = CliRunner().invoke(
        app, list(map(str, arguments)), typed, environment(cluster, database, **settings)
    )
    if result.exception and not isinstance(result.exception, SystemExit):
        if (message := explain(result.exception)) is None:
            raise result.exception
        return 1, message
    return result.exit_code, result.stdout


def administer(cluster, method, *arguments):
    """Call one method of the admin client."""

    async def call():
        async with admin_client(cluster) as admin:
            return await getattr(admin, method)(*arguments)

    return asyncio.run(call())


def recreate(cluster, topic, partitions=2, **config):
    """Delete a topic and create it again: as periop would, or else with this config (`_` for `.`)."""
    administer(cluster, "delete_topics", [topic])
    wait_until(lambda: topic not in administer(cluster, "list_topics"), "the topic to go")
    if config:
        configs = {name.replace("_", "."): str(value) for name, value in config.items()}
        administer(cluster, "create_topics", [NewTopic(topic, partitions, 1, topic_configs=configs)])
    else:
        asyncio.run(create_topics(cluster, partitions))
    wait_until(lambda: topic in administer(cluster, "list_topics"), "the topic to come back")


def commit(cluster, role, offsets):
    """Set where a stage's group has got to, by (topic, partition)."""

    async def send():
        async with reader(cluster, cluster.group(role)) as consumer:
            places = {TopicPartition(*place): offset for place, offset in offsets.items()}
            consumer.assign(list(places))
            await consumer.commit(places)

    asyncio.run(send())


async def lag(consumer, topics):
    """How many records of these topics the reader's group has yet to commit."""
    partitions = await partitions_of(consumer, topics)
    ends = await consumer.end_offsets(partitions)
    return sum([ends[tp] - (await consumer.committed(tp) or 0) for tp in partitions])


def total_lag(cluster, roles=None):
    """The lag of the first role that has any, in flow order."""

    async def measure():
        for role, topics in cluster.topics.read_by().items():
            if role in (roles or [role]):
                async with reader(cluster, cluster.group(role)) as consumer:
                    if behind := await lag(consumer, topics):
                        return behind
        return 0

    return asyncio.run(measure())


def publish(cluster, records):
    """Send inputs, or raw `Message`s."""

    async def send():
        async with Publisher.open(cluster) as publisher:
            await publisher.deliver(
                r if isinstance(r, Message) else input_message(cluster, r) for r in records
            )

    asyncio.run(send())


def read_topic(cluster, topic):
    """Every record on it now."""

    async def read():
        records = []
        async with reader(cluster) as consumer:
            consumer.assign(partitions := await partitions_of(consumer, [topic]))
            ends = await consumer.end_offsets(partitions)
            while any([await consumer.position(tp) < end for tp, end in ends.items()]):
                records += [r for batch in (await consumer.getmany(timeout_ms=200)).values() for r in batch]
        return records

    return asyncio.run(read())
