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
    """The state of one named thing, such as an operation, as of an offset in its source partition."""

    name: str
    partition: int
    offset: int
    state: bytes | None
    """None deletes it."""
    unsent: tuple[bytes, ...] = ()
    """Outputs that follow from this state, and that whoever recovers it has to send."""


class Changelog:
    """Saves a stage's snapshots, and reads them back for whoever takes its partitions over.

    The first record of each partition is a stamp. A partition without one is new, or has lost records.
    """

    def __init__(self, cluster: Cluster, topic: str, publisher: Publisher) -> None:
        self._cluster = cluster
        self.topic = topic
        self._publisher = publisher
        self._keys: dict[str, bytes] = {}
        self.unstamped: set[int] = set()
        """Recovered partitions that are new, or have lost their oldest records."""
        self.rebuilt_at: dict[int, int] = {}
        """For each of the others, the offset up to which its state had to be rebuilt, or 0."""

    async def recover(self, partitions: Collection[int]) -> list[Snapshot]:
        """The newest snapshot of each name in these partitions. Older ones that remain are deleted."""
        self._keys = {}
        self.unstamped = set(partitions)
        self.rebuilt_at = {}
        if not partitions:
            return []
        newest: dict[str, Snapshot] = {}
        stale = []
        for snapshot in sorted(await self._read(partitions), key=lambda snapshot: snapshot.offset):
            older = newest.get(snapshot.name)
            if older:
                stale.append(Message(self.topic, _key(older), None, older.partition))
            newest[snapshot.name] = snapshot
            self._keys[snapshot.name] = _key(snapshot)
        await self._publisher.deliver(stale)
        return list(newest.values())

    async def stamp(self, rebuilt_at: Mapping[int, int]) -> None:
        """Record that the recovered partitions hold the state of everything committed so far."""
        await self._publisher.deliver(
            Message(self.topic, _STAMP, b"%d" % rebuilt_at.get(partition, 0), partition)
            for partition in self.unstamped
        )
        self.unstamped = set()

    async def save(self, snapshots: Iterable[Snapshot]) -> None:
        """Write these snapshots and, once Kafka has them all, delete those that they replace."""
        written = []
        replaced = []
        for snapshot in snapshots:
            old_key = self._keys.pop(snapshot.name, None)
            new_key = None
            if snapshot.state is not None:
                new_key = _key(snapshot)
                self._keys[snapshot.name] = new_key
                headers = [("unsent", output) for output in snapshot.unsent]
                written.append(Message(self.topic, new_key, snapshot.state, snapshot.partition, headers))
            if old_key and old_key != new_key:
                replaced.append(Message(self.topic, old_key, None, snapshot.partition))
        await self._publisher.deliver(written)
        await self._publisher.deliver(replaced)

    async def _read(self, partitions: Collection[int]) -> list[Snapshot]:
        """Every snapshot in these partitions that has not been deleted. Stamps are noted on the way."""
        live: dict[tuple[int, bytes], Snapshot] = {}
        async for record in read_to_end(self._cluster, self.topic, partitions):
            partition = record.partition
            key = record.key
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
