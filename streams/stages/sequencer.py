"""The sequencer: checks each input and appends it to the journal under its operation's key.

What names no operation goes on to matching.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from aiokafka import ConsumerRecord, TopicPartition

from ...schemas import internal
from ...schemas.checks import MAX_EXTRA_CHANNELS
from ...schemas.dead_letters import DeadLetter
from ...schemas.journal import Fact, JournalEntry, interleave
from ...schemas.record import InvalidInput
from ...schemas.samples import Block, Rows, Samples
from ...schemas.unmatched import Source
from ..kafka.agent import Arrived, yielding_chunks
from ..kafka.cluster import Cluster
from ..publisher import Message, Publisher
from .forwarding import forwarded
from .graph import GraphVersion
from .intake import FactRun, Objects, Run, VitalsRun, read_facts, read_vitals
from .merge import Merge

RECORDS_PER_TURN = 4_096
"""They also stay in the processor's cache from one pass over them to the next."""


class _Stall(NamedTuple):
    """Records whose schemas are being fetched. The other partitions go on without them."""

    records: list[ConsumerRecord]
    learning: asyncio.Task[None]
    later: list[ConsumerRecord]


class Sequencer:
    role = "sequencer"

    def __init__(
        self, cluster: Cluster, publisher: Publisher, graph: GraphVersion, key: bytes, now: Callable[[], int]
    ) -> None:
        self._names = cluster.topics
        self.topics: Collection[str] = self._names.read_by()[self.role]
        self._framing, self._publisher, self._graph, self._key, self._now = (
            cluster.framing, publisher, graph, key, now,
        )  # fmt: skip
        self._merge = Merge((), 0)
        self._stalled: dict[TopicPartition, _Stall] = {}

    async def assigned(self, partitions: Collection[TopicPartition]) -> None:
        for stall in self._stalled.values():
            stall.learning.cancel()
        self._merge, self._stalled = Merge(partitions, time.monotonic()), {}

    async def handle(self, arrived: dict[TopicPartition, Arrived]) -> None:
        now, now_s = self._now(), time.monotonic()
        messages: list[Message] = []

        def refuse(record: ConsumerRecord, fault: InvalidInput) -> None:
            source = record.topic, record.partition, record.offset
            letter = DeadLetter(*source, now, fault.reason, fault.message, record.key, record.value)
            headers = [*record.headers, *letter.headers()]
            messages.append(Message(self._names.dead_letters, record.key, record.value, headers=headers))

        readable: dict[str, list[ConsumerRecord]] = defaultdict(list)  # together: live, each has only a few
        for tp in sorted(arrived):
            readable[tp.topic] += (records := self._readable(tp, arrived[tp].records))
            behind = arrived[tp].behind or tp in self._stalled
            self._merge.polled(tp, delivered=bool(records), behind=behind, now_s=now_s)
        for topic, records in readable.items():
            read = read_vitals if topic == self._names.vitals else read_facts
            async for piece in yielding_chunks(records, RECORDS_PER_TURN):
                run = read(piece, self._framing, now, self._key, refuse)
                for partition in range(piece[0].partition, piece[-1].partition + 1):
                    if part := run.of_partition(partition):
                        self._merge.add(TopicPartition(topic, partition), part)
        await self._publisher.deliver(chain(messages, self._messages(self._merge.release(now_s), now)))

    async def flush(self) -> None:
        """What is still waiting to be merged is read again by the next owner."""

    def unfinished(self) -> dict[TopicPartition, int]:
        return {
            tp: stall.records[0].offset for tp, stall in self._stalled.items()
        } | self._merge.waiting_from()

    def full(self) -> Collection[TopicPartition]:
        return [*self._merge.full(), *self._stalled]

    def _readable(self, tp: TopicPartition, records: list[ConsumerRecord]) -> list[ConsumerRecord]:
        if stall := self._stalled.get(tp):
            if not stall.learning.done():
                stall.later.extend(records)
                return []
            stall.learning.result()
            del self._stalled[tp]
            return stall.records + self._readable(tp, stall.later + records)
        if self._framing.knows(record.value for record in records):
            return records
        learning = asyncio.create_task(self._framing.learn([record.value for record in records]))
        self._stalled[tp] = _Stall(records, learning, [])
        return []

    def _messages(self, runs: Sequence[Run], now: int) -> Iterator[Message]:
        arrived = chain.from_iterable(run.facts for run in runs if isinstance(run, FactRun))
        facts = sorted(arrived, key=lambda fact: fact.event.known_at)
        named, sourced = {}, []
        for owner, packs in by_owner(self._names.vitals, [r for r in runs if isinstance(r, VitalsRun)]):
            if isinstance(owner, str):
                named[owner] = packs
            else:
                sourced += [(owner, pack.block) for pack in packs]
        for entry in self._entries(named, facts, now):
            yield Message(self._names.journal, entry.operation_id.encode(), internal.encode(entry))
        # Matching sees every fact: any of them may identify a patient, or be corrected without its operation.
        for record in forwarded(self._names.vitals, facts, sourced, now, self._graph.version):
            yield Message(self._names.unmatched, None, internal.encode(record), 0)

    def _entries(
        self, samples: dict[str, list[Samples]], arrived: Sequence[Fact], now: int
    ) -> Iterator[JournalEntry]:
        facts: dict[str, list[Fact]] = defaultdict(list)
        for fact in arrived:
            if fact.event.operation_id is not None:
                facts[fact.event.operation_id].append(fact)
        version, no_samples = self._graph.version, [Samples(self._names.vitals, 0, 0, b"")]
        for operation_id in samples | facts:
            packs = samples.get(operation_id, no_samples)
            for pack in packs:
                for part in interleave(pack, facts.get(operation_id, ()) if pack is packs[-1] else ()):
                    if isinstance(part, Samples):
                        yield JournalEntry(operation_id, now, part, (), version)
                    else:
                        yield JournalEntry(operation_id, now, None, part, version)


def by_owner(topic: str, runs: Sequence[VitalsRun]) -> Iterator[tuple[str | Source, list[Samples]]]:
    """Each operation's or source's samples, in time order."""
    if not runs:
        return
    run = VitalsRun.joined(runs)
    rows, others, ids = run.rows, run.others, run.operation_ids.tolist()
    numbers = {operation_id: number for number, operation_id in enumerate(dict.fromkeys(ids))}
    owners = np.fromiter(map(numbers.__getitem__, ids), np.intp, len(ids))
    order = np.lexsort([rows["at"], owners])
    rows, others = rows.take(order), others[order]
    counts = np.bincount(owners)
    ends = counts.cumsum()
    starts, packed, size = ends - counts, rows.tobytes(), rows.itemsize
    columns = (
        starts,
        ends,
        rows["at"][starts],
        rows["at"][ends - 1],
        np.logical_or.reduceat(others.astype(bool), starts),
    )
    for owner, start, end, first_at, last_at, wide in zip(
        numbers, *(c.tolist() for c in columns), strict=True
    ):
        if wide:
            yield owner, list(_widened(topic, rows[start:end], others[start:end]))
        else:
            yield owner, [Samples(topic, first_at, last_at, packed[start * size : end * size])]


def _widened(topic: str, rows: Rows, others: Objects) -> Iterator[Samples]:
    """The rows with a column for each extra channel, split up if they name too many between them."""
    names = tuple(sorted({name for other in others if other for name in other}))
    if len(names) > MAX_EXTRA_CHANNELS:
        half = len(rows) // 2
        yield from _widened(topic, rows[:half], others[:half])
        yield from _widened(topic, rows[half:], others[half:])
        return
    values = np.array([[(other or {}).get(name) for name in names] for other in others], np.float32)
    yield Samples.of(topic, Block(rows).widened(names, values).rows, names)
