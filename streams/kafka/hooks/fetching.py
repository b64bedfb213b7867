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
    """aiokafka passes each record through four Python calls. A fetch with nothing to skip needs none."""

    _partition_records: Any

    def getall(self, max_records: int | None = None) -> list[ConsumerRecord]:
        tp, source = self._topic_partition, self._partition_records
        if (
            max_records
            or not (source and self.check_assignment(tp))
            or getgeneratorstate(source._records_iterator) != GEN_CREATED
            or source._aborted_transactions
            or source._key_deserializer
            or source._value_deserializer
        ):
            return list(super().getall(max_records))
        (topic, partition), records = tp, []
        while batch := source._records.next_batch():
            if not batch.validate_crc():
                raise CorruptRecordException(f"a batch in {topic} partition {partition} fails its checksum")
            first, kind = source.next_fetch_offset, batch.timestamp_type
            if not batch.is_control_batch:
                records += [
                    _LightRecord(
                        topic, partition, offset, r.timestamp, kind, key := r.key, value := r.value, None,
                        -1 if key is None else len(key), -1 if value is None else len(value),
                        tuple(r.headers),
                    )
                    for r in batch
                    if (offset := r.offset) >= first
                ]  # fmt: skip
            source.next_fetch_offset = batch.next_offset
        self._update_position()
        self._partition_records = None
        return records


def install_fast_fetching() -> None:
    """Make every aiokafka consumer in this process build its records the cheaper way."""
    fetcher.ConsumerRecord = _LightRecord
    fetcher.FetchResult = _FetchResult
