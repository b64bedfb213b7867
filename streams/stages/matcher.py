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


class Matching:
    role = "matcher"

    def __init__(
        self, cluster: Cluster, publisher: Publisher, settings: MatchingSettings, now: Callable[[], int]
    ) -> None:
        self._cluster, self._publisher, self._settings, self._now = cluster, publisher, settings, now
        self._names = cluster.topics
        self.topics: Collection[str] = self._names.read_by()[self.role]
        self._log = TopicPartition(self._names.unmatched, 0)
        self.changelog = Changelog(cluster, self._names.matching, publisher)
        self.matcher: Matcher | None = None
        """None while another worker has the partition."""
        self._parts: list[Snapshot] = []
        self._saved_bytes, self._unsaved_bytes, self._saved_at_s, self._ticked_at = 0, 0, 0.0, 0

    async def assigned(self, partitions: Collection[TopicPartition]) -> None:
        self.matcher = None
        self._parts = await self.changelog.recover([0] if self._log in partitions else [])
        if self._log not in partitions:
            return
        checkpoint = _newest_whole(self._parts)
        matcher = (
            await asyncio.to_thread(Matcher.restore, checkpoint) if checkpoint else Matcher(self._settings)
        )
        self._saved_bytes, self._unsaved_bytes, self._saved_at_s = len(checkpoint), 0, time.monotonic()
        await self._catch_up(matcher)
        self.matcher = matcher
        # Records are folded again under the settings that they were first folded under.
        if not checkpoint or matcher.state.settings != self._settings:
            matcher.state.settings = self._settings
            await self._save(matcher)

    async def handle(self, arrived: dict[TopicPartition, Arrived]) -> None:
        if (matcher := self.matcher) is None:
            return
        (records, behind), now = arrived[self._log], self._now()
        messages: list[Message] = []
        async for (record,) in yielding_chunks(records, 1):
            messages += self._messages(self._fold(matcher, record), now)
        if not behind and now >= max(matcher.tick_due_at(), self._ticked_at + self._settings.tick_ms):
            self._ticked_at = now
            messages.append(Message(self._log.topic, None, internal.encode(Unmatched(now)), 0))
        await self._publisher.deliver(messages)
        # Never more bytes of checkpoints than of records, and never many more records to fold again.
        overdue = time.monotonic() - self._saved_at_s > MAX_S_BETWEEN_CHECKPOINTS
        if overdue or self._unsaved_bytes > max(self._saved_bytes, MIN_BYTES_BETWEEN_CHECKPOINTS):
            await self.flush()

    async def flush(self) -> None:
        if self.matcher and self._unsaved_bytes:
            await self._save(self.matcher)

    async def flaw_in_rebuilding(self) -> str | None:
        return None

    def unfinished(self) -> dict[TopicPartition, int]:
        return {}

    def full(self) -> Collection[TopicPartition]:
        return ()

    def _fold(self, matcher: Matcher, record: ConsumerRecord) -> Matched:
        self._unsaved_bytes += len(record.value or b"")
        if (unmatched := read_own(record, Unmatched, internal.decode)) is None:
            why = "only periop's sequencer may write to this topic"
            return Matched([], [Refusal(self._log.topic, 0, record.offset, "wrong-record", why, None)])
        return matcher.fold(record.offset, unmatched)

    def _messages(self, matched: Matched, now: int) -> Iterator[Message]:
        for entry in matched.entries:
            yield Message(self._names.journal, entry.operation_id.encode(), internal.encode(entry))
        for topic, partition, offset, reason, why, record in matched.refusals:
            _, key, value, *_ = input_message(self._cluster, record) if record else (None, None, None)
            letter = DeadLetter(topic, partition, offset, now, reason, why, key, value)
            yield Message(self._names.dead_letters, key, value, headers=letter.headers(self.role))

    async def _catch_up(self, matcher: Matcher) -> None:
        async with reader(self._cluster, self._cluster.group(self.role)) as consumer:
            done = await retry_transient(lambda: consumer.committed(self._log)) or 0
            if done <= matcher.state.offset:
                return
            consumer.assign([self._log])
            earliest = (await retry_transient(lambda: consumer.beginning_offsets([self._log])))[self._log]
            consumer.seek(self._log, max(earliest, matcher.state.offset))
            while await consumer.position(self._log) < done:
                for record in (await consumer.getmany(timeout_ms=200)).get(self._log, ()):
                    if record.offset < done:
                        self._fold(matcher, record)

    async def _save(self, matcher: Matcher) -> None:
        """In parts that any broker takes. The old ones go only once every new one is there."""
        state, offset = matcher.snapshot(), matcher.state.offset
        pieces = [state[i : i + PART_BYTES] for i in range(0, len(state), PART_BYTES)]
        name = f"{time.time_ns():020} {len(pieces)}"
        parts = [Snapshot(f"{name} {i:06}", 0, offset, piece) for i, piece in enumerate(pieces)]
        await self.changelog.save(parts)
        await self.changelog.save(old._replace(state=None) for old in self._parts if old.offset <= offset)
        self._parts = [
            *(old for old in self._parts if old.offset > offset),
            *(p._replace(state=None) for p in parts),
        ]
        self._saved_bytes, self._unsaved_bytes, self._saved_at_s = len(state), 0, time.monotonic()


def _newest_whole(parts: Collection[Snapshot]) -> bytes:
    checkpoints: dict[tuple[int, str], list[bytes]] = defaultdict(list)
    for part in sorted(parts, key=lambda part: part.name):
        checkpoints[part.offset, part.name.rpartition(" ")[0]].append(part.state or b"")
    whole = [key for key, pieces in checkpoints.items() if len(pieces) == int(key[1].rpartition(" ")[2])]
    return b"".join(checkpoints[max(whole)]) if whole else b""
