"""The living graph. Its topic has one partition, so that every worker sees the same nodes in the same order.

A version is an offset: it holds the nodes below it. The sequencer stamps the version on journal entries, and
the scorer waits until it has read that far.
"""

import asyncio
import uuid
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import islice

from aiokafka import ConsumerRecord, TopicPartition

from ...models.model import MAX_GRAPH_NODES, GraphModel, Model
from ...schemas import wire
from ...schemas.outputs import GraphNode
from ..kafka.admin import read_to_end, reader, retry_transient
from ..kafka.agent import read_own
from ..kafka.cluster import Cluster
from ..publisher import Message, Publisher

POLL_EVERY_S = 1.0
KEPT_NODES = 2 * MAX_GRAPH_NODES
"""More than a version holds, because an open operation keeps the version that it started with."""


def node_message(cluster: Cluster, node: GraphNode) -> Message:
    """The message that adds a node to the graph."""
    # A repeat gets a key of its own. Under the same key, compaction would move the node to a later version.
    key = f"{node.operation_id}\0{uuid.uuid4().hex}".encode()
    return Message(cluster.topics.graph, key, wire.encode(node), partition=0)


async def remove_operations(cluster: Cluster, operation_ids: Collection[str]) -> int:
    """Take these operations out of every worker's graph, and in time off the topic.

    It returns how many nodes they had.
    """
    encoded_ids = {operation_id.encode() for operation_id in operation_ids}
    keys = set()
    async for record in read_to_end(cluster, cluster.topics.graph):
        if record.value is None:
            keys.discard(record.key)
        elif record.key and record.key.rpartition(b"\0")[0] in encoded_ids:
            keys.add(record.key)
    async with Publisher.open(cluster) as publisher:
        await publisher.deliver(node_tombstone(cluster, key) for key in keys)
    return len(keys)


def node_tombstone(cluster: Cluster, key: bytes) -> Message:
    """The message that takes the node with this key out of the graph."""
    return Message(cluster.topics.graph, key, None, partition=0)


class GraphVersion:
    """Tracks the graph's newest version, for the sequencer."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._partition = TopicPartition(cluster.topics.graph, 0)
        self.version = 0
        self.known = asyncio.Event()

    async def follow(self) -> None:
        """Keep `version` at the topic's end until cancelled. `known` is set after the first answer."""
        async with reader(self._cluster) as consumer:
            while True:
                ends = await retry_transient(lambda: consumer.end_offsets([self._partition]))
                self.version = ends[self._partition]
                self.known.set()
                await asyncio.sleep(POLL_EVERY_S)


class GraphFollower:
    """Keeps the scorer's models up with the topic."""

    def __init__(self, cluster: Cluster, publisher: Publisher, models: Sequence[Model]) -> None:
        self._cluster = cluster
        self._publisher = publisher
        self._models = {model.identity.digest: model for model in models if isinstance(model, GraphModel)}
        self._offsets: dict[str, dict[bytes, int]] = {digest: {} for digest in self._models}
        """For each bundle, the offset of each of its nodes by key, oldest first."""
        self._version = 0
        self._advanced = asyncio.Condition()

    async def wait_for_version(self, version: int) -> None:
        """Wait until the models have every node of this version. With no graph model, there is no wait."""
        if self._models and version > self._version:
            async with self._advanced:
                await self._advanced.wait_for(lambda: self._version >= version)

    async def follow(self) -> None:
        """Read the topic from its start into the graph models, if there are any, until cancelled."""
        if not self._models:
            return
        partition = TopicPartition(self._cluster.topics.graph, 0)
        async with reader(self._cluster) as consumer:
            consumer.assign([partition])
            while True:
                fetched = await consumer.getmany(timeout_ms=1000)
                self._apply(fetched.get(partition, []))
                async with self._advanced:
                    self._version = await consumer.position(partition)
                    self._advanced.notify_all()
                if self._version >= (consumer.highwater(partition) or 0):
                    await self._evict()

    def _apply(self, records: Sequence[ConsumerRecord]) -> None:
        """Add these records' nodes to their bundles' models, then remove those that have a tombstone."""
        added: dict[str, list[tuple[int, GraphNode]]] = defaultdict(list)
        for record in records:
            node = read_own(record, GraphNode, wire.decode)
            if node and node.bundle in self._models:
                added[node.bundle].append((record.offset, node))
                self._offsets[node.bundle][record.key] = record.offset
        deleted_keys = [record.key for record in records if not record.value]
        for digest, model in self._models.items():
            if added[digest]:
                model.add_nodes(added[digest])
            offsets = self._offsets[digest]
            removed = []
            for key in deleted_keys:
                if key in offsets:
                    removed.append(offsets.pop(key))
            if removed:
                model.remove_nodes(removed)

    async def _evict(self) -> None:
        """Delete a bundle's oldest nodes from the topic, once it has 1% more than `KEPT_NODES`."""
        for offsets in self._offsets.values():
            if len(offsets) > KEPT_NODES * 1.01:
                oldest = list(islice(offsets, len(offsets) - KEPT_NODES))
                await self._publisher.deliver(node_tombstone(self._cluster, key) for key in oldest)
