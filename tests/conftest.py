"""Fixtures for real services. PERIOP_TEST_BROKER and PERIOP_TEST_DATABASE name servers that already run."""

import asyncio
import os
import uuid
from contextlib import ExitStack
from dataclasses import astuple
from pathlib import Path

import hypothesis
import pytest

from periop.storage.archive import Archive
from periop.streams.kafka.admin import admin_client, create_topics
from periop.streams.kafka.cluster import Cluster
from support.services import Unavailable
from support.services.kafka import Kafka
from support.services.postgres import Postgres, new_database

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def missing():
    """Call it with what is not installed: that fails in CI, and skips elsewhere."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="session")
def broker(tmp_path_factory, missing):
    with ExitStack() as stack:
        try:
            yield (
                os.environ.get("PERIOP_TEST_BROKER")
                or stack.enter_context(Kafka(tmp_path_factory.mktemp("kafka"))).address
            )
        except Unavailable as why:
            missing(str(why))


@pytest.fixture(scope="session")
def postgres(missing):
    with ExitStack() as stack:
        try:
            yield os.environ.get("PERIOP_TEST_DATABASE") or stack.enter_context(Postgres()).url
        except Unavailable as why:
            missing(str(why))


@pytest.fixture
def cluster(broker):
    """Apache Kafka, with periop's topics under a prefix of this test's own."""
    cluster = Cluster(broker, f"test-{uuid.uuid4().hex[:8]}")
    asyncio.run(create_topics(cluster, partitions=2))
    yield cluster

    async def delete():
        async with admin_client(cluster) as admin:
            await admin.delete_topics(list(astuple(cluster.topics)))

    asyncio.run(delete())


@pytest.fixture
def database(postgres):
    """The URL of an empty PostgreSQL database."""
    with new_database(postgres) as url:
        yield url


@pytest.fixture(params=["sqlite", "postgresql"])
def archive(request, tmp_path):
    """An empty archive in each database."""
    url = f"sqlite:///{tmp_path}/a.db" if request.param == "sqlite" else request.getfixturevalue("database")
    archive = Archive.open(url, create=True)
    yield archive
    archive.engine.dispose()


@pytest.fixture(scope="session")
def data(missing):
    """The folder of public data sets."""
    return Path(os.environ.get("PERIOP_DATA") or missing("PERIOP_DATA does not name the public data sets"))
