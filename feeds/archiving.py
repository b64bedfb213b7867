"""Recordings straight into the archive, without Kafka. An operation is written whole or not at all."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from sqlalchemy import Connection, select

from ..schemas import internal
from ..schemas.journal import JournalEntry, Journalled
from ..schemas.record import InvalidInput
from ..storage import tables
from ..storage.archive import Archive
from ..storage.erasure import erased_among
from ..storage.pins import key_pin, pin_archive
from ..storage.writes import Batch
from .recording import Recording

_BATCH_OPERATIONS = 200
_BATCH_BYTES = 8 * 2**20

_EncodedJournals = dict[str, list[tuple[Journalled, bytes]]]
"""By operation id, each entry with the payload that the archive stores."""


@dataclass
class Archived:
    """What became of the operations that were offered to the archive."""

    added: int = 0
    unchanged: int = 0
    erased: int = 0
    """Left out, so that importing a file again does not bring an erased patient back."""
    refused: list[str] = field(default_factory=list)
    """Operations that the archive already holds with other content."""

    def summary(self) -> str:
        """The counts, as one line for the user."""
        erased = f", {self.erased:,} left out as erased" if self.erased else ""
        return f"{self.added:,} operations archived, {self.unchanged:,} already there{erased}"

    def raise_if_refused(self) -> None:
        """Raise `InvalidInput`, naming the first few, if any operation was refused."""
        if self.refused:
            named = ", ".join(self.refused[:5]) + (", ..." if len(self.refused) > 5 else "")
            raise InvalidInput(
                "already-archived",
                f"{len(self.refused):,} operations were refused, because the archive holds them with other "
                f"content ({named}): use other ids or another archive",
            )


def archive_recordings(
    recordings: Iterable[Recording], archive: Archive, source: str, key: bytes, now: int
) -> Archived:
    """Archive the journal that each recording would have had live, with patient ids hashed under `key`."""
    return archive_journals((recording.journal(source, key, now) for recording in recordings), archive, key)


def archive_journals(operations: Iterable[list[Journalled]], archive: Archive, key: bytes) -> Archived:
    """Write each journal that the archive does not yet hold, a batch to a transaction.

    A journal is never added to or replaced: scores that were made from it must stay reproducible.
    """
    pin_archive(archive.engine, key_pin(key))
    result = Archived()
    for journals in _encoded_batches(operations):
        with archive.engine.begin() as connection:
            held = _held_payloads(connection, journals)
            erased = erased_among(connection, journals)
            batch = Batch()
            for operation_id, entries in journals.items():
                if operation_id in erased:
                    result.erased += 1
                elif operation_id not in held:
                    result.added += 1
                    for (offset, entry), payload in entries:
                        batch.add_entry(offset, entry, payload)
                elif _is_same_journal(held[operation_id], [journalled for journalled, _ in entries]):
                    result.unchanged += 1
                else:
                    result.refused.append(operation_id)
            batch.write(connection)
    return result


def _held_payloads(connection: Connection, operation_ids: Iterable[str]) -> dict[str, list[bytes]]:
    """The encoded entries, in journal order, of those of these operations that the archive holds."""
    column = tables.journal.c
    query = (
        select(column.operation_id, column.payload)
        .where(column.operation_id.in_(operation_ids))
        .order_by(column.operation_id, column.journal_offset)
    )
    held = defaultdict(list)
    for operation_id, payload in connection.execute(query):
        held[operation_id].append(payload)
    return held


def _is_same_journal(payloads: list[bytes], journal: list[Journalled]) -> bool:
    """Whether the archive holds this very journal. It is decoded first, as it may be in an older format."""
    return [internal.decode(payload, JournalEntry) for payload in payloads] == [entry for _, entry in journal]


def _encoded_batches(operations: Iterable[list[Journalled]]) -> Iterator[_EncodedJournals]:
    """The journals, encoded, in batches that suit one transaction. An empty journal is passed over."""
    journals: _EncodedJournals = {}
    size = 0
    for journal in filter(None, operations):
        operation_id = journal[0].entry.operation_id
        is_full = len(journals) >= _BATCH_OPERATIONS or size >= _BATCH_BYTES
        # An id that comes twice must meet its first journal in the archive.
        if is_full or operation_id in journals:
            yield journals
            journals = {}
            size = 0
        journals[operation_id] = [(journalled, internal.encode(journalled.entry)) for journalled in journal]
        size += sum(len(payload) for _, payload in journals[operation_id])
    yield journals
