"""A cheaper way for aiokafka to turn a fetch into records."""

from inspect import GEN_CREATED, getgeneratorstate
from typing import Any

import msgspec
from aiokafka import ConsumerRecord
from aiokafka.consumer import fetcher
from aiokafka.errors import CorruptRecordException


class _LightRecord(msgspec.Struct, gc=False):
    """aiokafka's ConsumerRecord, field for field. Building that one was a third of a worker's time."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    timestamp_type: int
    key: bytes | None
    value: bytes | None
    checksum: int | None
    serialized_key_size: int
    serialized_value_size: int
    headers: tuple[tuple[str, bytes], ...]


class _FetchResult(fetcher.FetchResult):  # type: ignore[misc]
    """One partition's fetch, turned into records a batch at a time.

    aiokafka passes each record through four Python calls. A fetch with nothing to skip needs none.
    """

    _partition_records: Any

    def getall(self, max_records: int | None = None) -> list[ConsumerRecord]:
        if max_records or not self._can_drain_whole():
            return list(super().getall(max_records))
        topic, partition = self._topic_partition
        source = self._partition_records
        records = []
        while batch := source._records.next_batch():
            if not batch.validate_crc():
                raise CorruptRecordException(f"a batch in {topic} partition {partition} fails its checksum")
            first = source.next_fetch_offset
            timestamp_type = batch.timestamp_type
            if not batch.is_control_batch:
                # This runs for every record, so each attribute is read once and the arguments are positional.
                records += [
                    _LightRecord(
                        topic, partition, offset, record.timestamp, timestamp_type,
                        key := record.key, value := record.value, None,
                        -1 if key is None else len(key), -1 if value is None else len(value),
                        tuple(record.headers),
                    )
                    for record in batch
                    if (offset := record.offset) >= first
                ]  # fmt: skip
            source.next_fetch_offset = batch.next_offset
        self._update_position()
        self._partition_records = None
        return records

    def _can_drain_whole(self) -> bool:
        """Whether the fetch is still wanted and unread, with nothing to skip and nothing to deserialise."""
        source = self._partition_records
        if not (source and self.check_assignment(self._topic_partition)):
            return False
        unread = getgeneratorstate(source._records_iterator) == GEN_CREATED
        deserialises = source._key_deserializer or source._value_deserializer
        return unread and not source._aborted_transactions and not deserialises


def install_fast_fetching() -> None:
    """Make every aiokafka consumer in this process build its records the cheaper way."""
    fetcher.ConsumerRecord = _LightRecord
    fetcher.FetchResult = _FetchResult
