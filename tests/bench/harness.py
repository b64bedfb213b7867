"""Topics, environments and processes for a benchmark run."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from periop.streams.kafka.admin import admin_client, create_topics
from periop.streams.kafka.cluster import Cluster

ROOT = Path(__file__).parents[2]
PEERS = {"quix_app": "quixstreams==3.28.1", "bytewax_flow": "bytewax[kafka]==0.21.1"}


@contextmanager
def fresh_cluster(broker, inputs=None):
    """New topics, apart from the input topics of `inputs`."""
    shared = {"vitals": inputs.topics.vitals, "his": inputs.topics.his} if inputs else {}
    cluster = Cluster(broker, f"bench-{uuid.uuid4().hex[:8]}", shared)
    asyncio.run(create_topics(cluster))

    async def delete():
        async with admin_client(cluster) as admin:
            await admin.delete_topics([name for name in await admin.list_topics() if cluster.prefix in name])

    try:
        yield cluster
    finally:
        asyncio.run(delete())


def producer(cluster, **options):
    settings = {
        "bootstrap.servers": cluster.broker,
        "partitioner": "murmur2_random",
        "enable.idempotence": True,
    }
    return Producer(settings | {"queue.buffering.max.messages": 0} | options)


@contextmanager
def follower(cluster, *roles):
    """Reads these output topics from their start."""
    consumer = Consumer(
        {"bootstrap.servers": cluster.broker, "group.id": "bench", "enable.auto.commit": False}
    )
    topics = [asdict(cluster.topics)[role] for role in roles]
    partitions = {topic: consumer.list_topics(topic).topics[topic].partitions for topic in topics}
    consumer.assign([TopicPartition(t, p, OFFSET_BEGINNING) for t in topics for p in partitions[t]])
    try:
        yield consumer
    finally:
        consumer.close()


@cache
def python_for(contender):
    if contender not in PEERS:
        return sys.executable
    uv, folder = Path(sys.executable).with_name("uv"), ROOT / "build" / "peers" / contender
    subprocess.run(
        [uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, folder], check=True
    )
    subprocess.run(
        [uv, "pip", "install", "--quiet", "--python", folder, "-e", ROOT, PEERS[contender]], check=True
    )
    return folder / "bin" / "python"


@contextmanager
def started(contender, cluster, *arguments):
    variables = {
        "BENCH_CLUSTER": json.dumps([cluster.broker, cluster.prefix, cluster.topic_names]),
        "PYTHONPATH": str(ROOT / "tests"),
        "OMP_NUM_THREADS": "1",
    }
    command = [python_for(contender), "-m", f"bench.contenders.{contender}", *arguments]
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(command, env=os.environ | variables, cwd=folder, stdout=subprocess.PIPE)
        try:
            yield process
        finally:
            process.kill()
            process.wait()


def cpu_seconds(process):
    """As the contender reports when it ends."""
    printed, _ = process.communicate(timeout=600)
    return json.loads(printed.splitlines()[-1])["cpu_s"]
