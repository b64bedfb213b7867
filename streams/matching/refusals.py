"""Inputs that matching gives up on, rebuilt so that they can be sent again."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ...schemas.his import HisEvent, PatientMerge
from ...schemas.journal import Fact
from ...schemas.patients import HASHED
from ...schemas.samples import Block
from ...schemas.unmatched import Source
from ...schemas.vitals import VitalsSample


class Refusal(NamedTuple):
    topic: str
    partition: int
    offset: int
    reason: str
    message: str
    record: VitalsSample | HisEvent | None
    """None if it is no longer held."""


def refused_fact(fact: Fact, reason: str, message: str) -> Refusal:
    event = replace(fact.event, patient_id=_marked(fact.event.patient_id))
    if event.merge:
        event = replace(event, merge=PatientMerge(HASHED + event.merge.former_patient_id))
    return Refusal(fact.topic, fact.partition, fact.offset, reason, message, event)


def refused_samples(source: Source, topic: str, block: Block, reason: str, message: str) -> Iterator[Refusal]:
    rows = block.rows
    samples = block.messages(operation_id=None)
    origin = {"location": source.location, "device_id": source.device_id}
    for partition, offset, sample in zip(
        rows["partition"].tolist(), rows["offset"].tolist(), samples, strict=True
    ):
        record = replace(sample, patient_id=_marked(source.patient_id), **origin)
        yield Refusal(topic, partition, offset, reason, message, record)


def _marked(patient_id: str | None) -> str | None:
    return patient_id and HASHED + patient_id
