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
    """An input to make a dead letter of: where it came from, and why it was refused."""

    topic: str
    partition: int
    offset: int
    reason: str
    message: str
    record: VitalsSample | HisEvent | None
    """The input rebuilt, or None if it is no longer held."""


def refused_fact(fact: Fact, reason: str, message: str) -> Refusal:
    """The refusal of a HIS event, with its patient ids marked as hashed already."""
    event = replace(fact.event, patient_id=_marked(fact.event.patient_id))
    if event.merge:
        event = replace(event, merge=PatientMerge(HASHED + event.merge.former_patient_id))
    return Refusal(
        topic=fact.topic,
        partition=fact.partition,
        offset=fact.offset,
        reason=reason,
        message=message,
        record=event,
    )


def refused_samples(source: Source, topic: str, block: Block, reason: str, message: str) -> Iterator[Refusal]:
    """A refusal for each sample in the block, rebuilt as its source sent it but for the hashed patient id."""
    partitions = block.rows["partition"].tolist()
    offsets = block.rows["offset"].tolist()
    samples = block.messages(operation_id=None)
    patient_id = _marked(source.patient_id)
    for partition, offset, sample in zip(partitions, offsets, samples, strict=True):
        record = replace(sample, patient_id=patient_id, location=source.location, device_id=source.device_id)
        yield Refusal(topic, partition, offset, reason, message, record)


def _marked(patient_id: str | None) -> str | None:
    """The id with the mark that stops the sequencer from hashing it again."""
    return patient_id and HASHED + patient_id
