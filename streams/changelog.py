"""State on a compacted topic, in the same partition as the records that it came from.

Each snapshot's key includes the offset that it was taken at, and its predecessor is deleted after it. So a
paused worker that wakes and writes old state cannot hide newer state, even from compaction.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from aiokafka import TopicPartition

from .admin import patiently, reader
from .cluster import Cluster
from .publisher import Message, Publisher


class Snapshot(NamedTuple):
    name: str
    partition: int
    offset: int
    state: bytes | None
    """None deletes it."""


class Changelog:
    def __init__(self, cluster: Cluster, topic: str, publisher: Publisher) -> None:
        self._cluster, self._topic, self._publisher = cluster, topic, publisher
        self._keys: dict[str, bytes] = {}

    async def recover(self, partitions: Collection[int]) -> list[Snapshot]:
        """The newest snapshot of each name in these partitions."""
        self._keys.clear()
        if not partitions:
            return []
        newest: dict[str, Snapshot] = {}
        stale = []
        for snapshot in sorted(await self._read(partitions), key=lambda snapshot: snapshot.offset):
            if older := newest.get(snapshot.name):
                stale.append(Message(self._topic, _key(older), None, older.partition))
            newest[snapshot.name], self._keys[snapshot.name] = snapshot, _key(snapshot)
        await self._publisher.deliver(stale)
        return list(newest.values())

    async def save(self, snapshots: Iterable[Snapshot]) -> None:
        written, replaced = [], []
        for snapshot in snapshots:
            old, new = self._keys.pop(snapshot.name, None), None
            if snapshot.state is not None:
                new = self._keys[snapshot.name] = _key(snapshot)
                written.append(Message(self._topic, new, snapshot.state, snapshot.partition))
            if old and old != new:
                replaced.append(Message(self._topic, old, None, snapshot.partition))
        await self._publisher.deliver(written)
        await self._publisher.deliver(replaced)

    async def _read(self, partitions: Collection[int]) -> list[Snapshot]:
        live: dict[bytes, Snapshot] = {}
        async with reader(self._cluster) as consumer:
            unread = [TopicPartition(self._topic, partition) for partition in partitions]
            consumer.assign(unread)
            ends = await patiently(lambda: consumer.end_offsets(unread))
            while unread := [tp for tp in unread if await consumer.position(tp) < ends[tp]]:
                for records in (await consumer.getmany(*unread, timeout_ms=200)).values():
                    for record in records:
                        if record.value is None:
                            live.pop(record.key, None)
                        else:
                            name, _, offset = record.key.decode().rpartition("\0")
                            live[record.key] = Snapshot(name, record.partition, int(offset), record.value)
        return list(live.values())


def _key(snapshot: Snapshot) -> bytes:
    return f"{snapshot.name}\0{snapshot.offset}".encode()
