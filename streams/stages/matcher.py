"""The matcher as a stage of the sequencer role.

Its topic is its log of changes. Offsets commit as soon as the entries are delivered; a checkpoint is written
now and then, and a new owner folds the records since that checkpoint again without sending anything.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from aiokafka import ConsumerRecord, TopicPartition

from ...schemas import internal
from ...schemas.dead_letters import DeadLetter
from ...schemas.unmatched import Unmatched
from ..kafka.admin import reader, retry_transient
from ..kafka.agent import Arrived, read_own, yielding_chunks
from ..kafka.changelog import Changelog, Snapshot
from ..kafka.cluster import Cluster
from ..matching.core import Matched, Matcher
from ..matching.refusals import Refusal
from ..matching.settings import MatchingSettings
from ..publisher import Message, Publisher, input_message

PART_BYTES = 500_000
MIN_BYTES_BETWEEN_CHECKPOINTS = 2**20
MAX_S_BETWEEN_CHECKPOINTS = 3_600.0


class MatcherStage:
    """The stage that folds the unmatched topic through a `Matcher`, and journals what finds an operation.

    The topic has one partition, so only one worker matches at a time.
    """

    role = "matcher"

    def __init__(
        self, cluster: Cluster, publisher: Publisher, settings: MatchingSettings, now: Callable[[], int]
    ) -> None:
        self._cluster = cluster
        self._publisher = publisher
        self._settings = settings
        self._now = now
        self._names = cluster.topics
        self.topics: Collection[str] = self._names.read_by()[self.role]
        self._partition = TopicPartition(self._names.unmatched, 0)
        self.changelog = Changelog(cluster, self._names.matching, publisher)
        self.matcher: Matcher | None = None
        """None while another worker has the partition."""
        self._parts: list[Snapshot] = []
        """The checkpoint parts on the changelog, for a later checkpoint to delete."""
        self._saved_bytes = 0
        self._unsaved_bytes = 0
        self._saved_at_s = 0.0
        self._ticked_at = 0

    async def assigned(self, partitions: Collection[TopicPartition]) -> None:
        """If the partition is ours, restore the newest checkpoint and catch up to the committed offset."""
        self.matcher = None
        self._parts = await self.changelog.recover([0] if self._partition in partitions else [])
        if self._partition not in partitions:
            return
        checkpoint = _newest_whole(self._parts)
        if checkpoint:
            matcher = await asyncio.to_thread(Matcher.restore, checkpoint)
        else:
            matcher = Matcher(self._settings)
        self._note_saved(checkpoint)
        await self._catch_up(matcher)
        self.matcher = matcher
        # Records are folded again under the settings that they were first folded under.
        if not checkpoint or matcher.state.settings != self._settings:
            matcher.state.settings = self._settings
            await self._save(matcher)

    async def handle(self, arrived: dict[TopicPartition, Arrived]) -> None:
        """Fold the records, publish what follows from them, and write a checkpoint if one is due.

        When a tick is due and there is no backlog, it appends an empty record to its own topic, which is how
        the matcher learns that time has passed.
        """
        matcher = self.matcher
        if matcher is None:
            return
        records, behind = arrived[self._partition]
        now = self._now()
        messages: list[Message] = []
        async for (record,) in yielding_chunks(records, 1):
            matched = self._fold(matcher, record)
            messages += self._messages(matched, now)
        if not behind and now >= max(matcher.tick_due_at(), self._ticked_at + self._settings.tick_ms):
            self._ticked_at = now
            messages.append(
                Message(self._partition.topic, None, internal.encode(Unmatched(now)), partition=0)
            )
        await self._publisher.deliver(messages)
        overdue = time.monotonic() - self._saved_at_s > MAX_S_BETWEEN_CHECKPOINTS
        # Never more bytes of checkpoints than of records, and never many more records to fold again.
        outgrown = self._unsaved_bytes > max(self._saved_bytes, MIN_BYTES_BETWEEN_CHECKPOINTS)
        if overdue or outgrown:
            await self.flush()

    async def flush(self) -> None:
        """Write a checkpoint, if anything has been folded since the last."""
        if self.matcher and self._unsaved_bytes:
            await self._save(self.matcher)

    async def flaw_in_rebuilding(self) -> str | None:
        return None

    def unfinished(self) -> dict[TopicPartition, int]:
        return {}

    def full(self) -> Collection[TopicPartition]:
        return ()

    def _fold(self, matcher: Matcher, record: ConsumerRecord) -> Matched:
        """What the matcher makes of one record. One that periop did not write is refused."""
        self._unsaved_bytes += len(record.value or b"")
        unmatched = read_own(record, Unmatched, internal.decode)
        if unmatched is None:
            refusal = Refusal(
                topic=self._partition.topic,
                partition=0,
                offset=record.offset,
                reason="wrong-record",
                message="only periop's sequencer may write to this topic",
                record=None,
            )
            return Matched([], [refusal])
        return matcher.fold(record.offset, unmatched)

    def _messages(self, matched: Matched, now: int) -> Iterator[Message]:
        """The journal entries and then the dead letters of one fold."""
        for entry in matched.entries:
            yield Message(self._names.journal, entry.operation_id.encode(), internal.encode(entry))
        for topic, partition, offset, reason, message, record in matched.refusals:
            key = None
            value = None
            if record:
                original = input_message(self._cluster, record)
                key = original.key
                value = original.value
            letter = DeadLetter(topic, partition, offset, now, reason, message, key, value)
            yield Message(self._names.dead_letters, key, value, headers=letter.headers(self.role))

    async def _catch_up(self, matcher: Matcher) -> None:
        """Fold the records from the checkpoint to the committed offset again, sending nothing."""
        async with reader(self._cluster, self._cluster.group(self.role)) as consumer:
            committed = await retry_transient(lambda: consumer.committed(self._partition)) or 0
            if committed <= matcher.state.offset:
                return
            consumer.assign([self._partition])
            beginnings = await retry_transient(lambda: consumer.beginning_offsets([self._partition]))
            consumer.seek(self._partition, max(beginnings[self._partition], matcher.state.offset))
            while await consumer.position(self._partition) < committed:
                fetched = await consumer.getmany(timeout_ms=200)
                for record in fetched.get(self._partition, ()):
                    if record.offset < committed:
                        self._fold(matcher, record)

    async def _save(self, matcher: Matcher) -> None:
        """Write a checkpoint. The old parts go only once every new one is there."""
        checkpoint = matcher.snapshot()
        offset = matcher.state.offset
        parts = _parts_of(checkpoint, offset)
        await self.changelog.save(parts)
        await self.changelog.save(old._replace(state=None) for old in self._parts if old.offset <= offset)
        ahead = [old for old in self._parts if old.offset > offset]
        self._parts = ahead + [part._replace(state=None) for part in parts]
        self._note_saved(checkpoint)

    def _note_saved(self, checkpoint: bytes) -> None:
        """Start counting bytes and time towards the checkpoint after this one."""
        self._saved_bytes = len(checkpoint)
        self._unsaved_bytes = 0
        self._saved_at_s = time.monotonic()


def _parts_of(checkpoint: bytes, offset: int) -> list[Snapshot]:
    """A checkpoint in parts that any broker takes, each named "TIME COUNT INDEX"."""
    pieces = [checkpoint[first : first + PART_BYTES] for first in range(0, len(checkpoint), PART_BYTES)]
    name = f"{time.time_ns():020} {len(pieces)}"
    return [Snapshot(f"{name} {index:06}", 0, offset, piece) for index, piece in enumerate(pieces)]


def _newest_whole(parts: Collection[Snapshot]) -> bytes:
    """The newest checkpoint that has all its parts, joined up. It is empty if there is none."""
    checkpoints: dict[tuple[int, str], list[bytes]] = defaultdict(list)
    for part in sorted(parts, key=lambda part: part.name):
        name, _, _ = part.name.rpartition(" ")
        checkpoints[part.offset, name].append(part.state or b"")
    whole = []
    for (offset, name), pieces in checkpoints.items():
        _, _, count = name.rpartition(" ")
        if len(pieces) == int(count):
            whole.append((offset, name))
    return b"".join(checkpoints[max(whole)]) if whole else b""
