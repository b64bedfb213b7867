"""An operator's changes to both the archive and Kafka. Each is safe to run again if it is cut short."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement

from ...schemas.patients import HASHED, pseudonym
from ...schemas.record import InvalidInput
from ...storage import erasure, tables
from ...storage.archive import Archive, Selection
from ...storage.letters import DeadLetterFilter, mark_retried, resendable
from ...storage.pins import KEY, key_pin, pinned_in, refuse_changes
from ..kafka.admin import reader
from ..kafka.cluster import Cluster
from ..kafka.hooks.metadata import layout_of
from ..publisher import Message, Publisher
from ..stages.graph import remove_operations
from .fingerprints import present_pins

SPARED_BECAUSE = "whose patient is someone else or in dispute: to erase one all the same, give --operation"

_LETTERS_AT_ONCE = 1_000
_OPERATIONS_AT_ONCE = 200


async def retry_letters(cluster: Cluster, archive: Archive, which: DeadLetterFilter, now: int) -> int:
    """Send refused inputs again, and return how many were sent.

    One that is sent twice counts once, like any repeated input. One that fails again gets a new letter, so
    `which` needs an `until`.
    """
    await _require_its_cluster(cluster, archive)
    input_topics = cluster.topics.read_by()["sequencer"]
    sent = 0
    async with Publisher.open(cluster) as publisher:
        while letters := resendable(archive.engine, which, input_topics, _LETTERS_AT_ONCE):
            await publisher.deliver(Message(letter.topic, letter.key, letter.value) for letter in letters)
            mark_retried(archive.engine, letters, now)
            sent += len(letters)
    return sent


@dataclass(frozen=True)
class Removal:
    """The operations and dead letters that an erasure or a pruning would delete, until `carry_out` does."""

    archive: Archive
    operation_ids: Sequence[str]
    letters: ColumnElement[bool]
    for_good: bool
    """The operations are never archived again."""
    spared: Sequence[str] = ()
    """Operations that name the patient somewhere, but are someone else's or in dispute."""

    def count_letters(self) -> int:
        with self.archive.engine.connect() as connection:
            return erasure.count_letters(connection, self.letters)

    async def carry_out(self, cluster: Cluster, now: int) -> int:
        """Delete from the graph and the archive, and return how many nodes left the graph.

        The rows go last, so that a second run finds the rest.
        """
        engine = self.archive.engine
        ids = self.operation_ids
        # An archive of imports alone has no Kafka, and so pins no topic.
        uses_kafka = bool(ids and pinned_in(engine).keys() - {KEY})
        if uses_kafka:
            await _require_its_cluster(cluster, self.archive)
        if self.for_good:
            with engine.begin() as connection:
                erasure.mark_erased(connection, ids, now)
        nodes = await remove_operations(cluster, ids) if uses_kafka else 0
        with engine.begin() as connection:
            erasure.delete_letters(connection, self.letters)
        for first in range(0, len(ids), _OPERATIONS_AT_ONCE):
            with engine.begin() as connection:
                erasure.delete_operations(connection, ids[first : first + _OPERATIONS_AT_ONCE])
        return nodes


def erasure_of(
    archive: Archive, patient_ids: Sequence[str], operation_ids: Sequence[str], key: bytes
) -> Removal:
    """The removal, for good, of these patients and operations and of the dead letters that name them.

    Finding nothing is an error, so that a mistyped id cannot pass for an erasure.
    """
    if patient_ids:
        refuse_changes(pinned_in(archive.engine), key_pin(key), "the archive")
    pseudonyms = [pseudonym(patient_id, key) for patient_id in patient_ids]
    named = []
    if operation_ids:
        named = [row.operation_id for row in archive.operations(Selection(operation_ids=operation_ids))]
    with archive.engine.connect() as connection:
        found = erasure.operations_naming(connection, pseudonyms)
        ids = sorted({*named, *found.theirs})
        spared = [name for name in found.others if name not in named]
        marked_pseudonyms = [HASHED + name for name in pseudonyms]
        mentions = [*patient_ids, *operation_ids, *ids, *pseudonyms, *marked_pseudonyms]
        letters = erasure.letters_naming(connection, mentions)
    removal = Removal(archive=archive, operation_ids=ids, letters=letters, for_good=True, spared=spared)
    if ids or removal.count_letters():
        return removal
    cause = "the archive holds nothing under that id: it is mistyped, or already erased"
    if spared:
        cause += f". It appears only in {', '.join(spared)}, {SPARED_BECAUSE}"
    raise InvalidInput("not-found", cause)


def pruning_of(archive: Archive, operations_before: int | None, letters_before: int) -> Removal:
    """The removal of operations and dead letters from before these times. None keeps every operation."""
    with archive.engine.connect() as connection:
        ids = [] if operations_before is None else erasure.operations_before(connection, operations_before)
    return Removal(archive, ids, tables.dead_letters.c.failed_at < letters_before, for_good=False)


async def _require_its_cluster(cluster: Cluster, archive: Archive) -> None:
    """Raise unless this cluster has the journal and graph topics that the archive was written from."""
    names = cluster.topics
    async with reader(cluster) as consumer:
        layout = await layout_of(consumer, [names.journal, names.graph])
    if len(layout.topics) < 2:
        raise InvalidInput(
            "bad-setting", f"Kafka has no {names.journal} or {names.graph}: check --broker and the prefix"
        )
    refuse_changes(pinned_in(archive.engine), present_pins(cluster, layout, None), "the archive")
