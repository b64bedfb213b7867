"""State on a compacted topic, in the same partition as the records that it came from.

Each snapshot's key includes the offset that it was taken at, and its predecessor is deleted after it. So a
paused worker that wakes and writes old state cannot hide newer state, even from compaction.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ..publisher import Message, Publisher
from .admin import read_to_end
from .cluster import Cluster

_STAMP = b"complete"  # no snapshot's key, because it has no NUL


class Snapshot(NamedTuple):
    name: str
    partition: int
    offset: int
    state: bytes | None
    """None deletes it."""
    unsent: tuple[bytes, ...] = ()
    """Outputs that follow from this state, and that whoever recovers it has to send."""


class Changelog:
    def __init__(self, cluster: Cluster, topic: str, publisher: Publisher) -> None:
        self._cluster, self.topic, self._publisher = cluster, topic, publisher
        self._keys: dict[str, bytes] = {}
        self.unstamped: set[int] = set()
        """Recovered partitions that are new, or have lost their oldest records."""
        self.rebuilt_at: dict[int, int] = {}
        """For each of the others, the offset up to which its state had to be rebuilt, or 0."""

    async def recover(self, partitions: Collection[int]) -> list[Snapshot]:
        """The newest snapshot of each name in these partitions."""
        self._keys, self.unstamped, self.rebuilt_at = {}, set(partitions), {}
        if not partitions:
            return []
        newest: dict[str, Snapshot] = {}
        stale = []
        for snapshot in sorted(await self._read(partitions), key=lambda snapshot: snapshot.offset):
            if older := newest.get(snapshot.name):
                stale.append(Message(self.topic, _key(older), None, older.partition))
            newest[snapshot.name], self._keys[snapshot.name] = snapshot, _key(snapshot)
        await self._publisher.deliver(stale)
        return list(newest.values())

    async def stamp(self, rebuilt_at: Mapping[int, int]) -> None:
        """Record that the recovered partitions hold the state of everything committed so far."""
        await self._publisher.deliver(
            Message(self.topic, _STAMP, b"%d" % rebuilt_at.get(p, 0), p) for p in self.unstamped
        )
        self.unstamped = set()

    async def save(self, snapshots: Iterable[Snapshot]) -> None:
        written, replaced = [], []
        for snapshot in snapshots:
            old, new = self._keys.pop(snapshot.name, None), None
            if snapshot.state is not None:
                new = self._keys[snapshot.name] = _key(snapshot)
                headers = [("unsent", output) for output in snapshot.unsent]
                written.append(Message(self.topic, new, snapshot.state, snapshot.partition, headers))
            if old and old != new:
                replaced.append(Message(self.topic, old, None, snapshot.partition))
        await self._publisher.deliver(written)
        await self._publisher.deliver(replaced)

    async def _read(self, partitions: Collection[int]) -> list[Snapshot]:
        live: dict[tuple[int, bytes], Snapshot] = {}
        async for record in read_to_end(self._cluster, self.topic, partitions):
            partition, key = record.partition, record.key
            if key == _STAMP:
                self.unstamped.discard(partition)
                self.rebuilt_at[partition] = int(record.value)
            elif record.value is None:
                live.pop((partition, key), None)
            else:
                name, _, offset = key.decode().rpartition("\0")
                unsent = tuple(output for _, output in record.headers)
                live[partition, key] = Snapshot(name, partition, int(offset), record.value, unsent)
        return list(live.values())


def _key(snapshot: Snapshot) -> bytes:
    return f"{snapshot.name}\0{snapshot.offset}".encode()
