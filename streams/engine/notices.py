"""Notices: which journalled input no score used, why, and where it came from."""

from ...schemas.journal import Fact
from ...schemas.outputs import Notice, Unused, event_id
from .monitor import Dropped


def samples_notice(operation_id: str, journal_offset: int, dropped: Dropped) -> Notice:
    """The notice for samples that the monitor set aside."""
    rows = dropped.rows
    # Some monitors resend the cuff with every sample: listing those would double the archive.
    listed = rows[:0] if dropped.reason is Unused.CUFF_RESENT else rows
    return _notice(
        operation_id,
        journal_offset,
        reason=dropped.reason,
        subject=dropped.subject,
        at=int(rows["at"].min()),
        count=len(rows),
        partitions=tuple(listed["partition"].tolist()),
        offsets=tuple(listed["offset"].tolist()),
    )


def fact_notice(operation_id: str, journal_offset: int, reason: Unused, fact: Fact) -> Notice:
    """The notice for a HIS event that was not charted."""
    return _notice(
        operation_id,
        journal_offset,
        reason=reason,
        subject=fact.event.event_id,
        at=fact.event.occurred_at,
        count=1,
        partitions=(fact.partition,),
        offsets=(fact.offset,),
    )


def _notice(
    operation_id: str,
    journal_offset: int,
    *,
    reason: Unused,
    subject: str,
    at: int,
    count: int,
    partitions: tuple[int, ...],
    offsets: tuple[int, ...],
) -> Notice:
    content = reason, subject, at, count, partitions, offsets
    return Notice(
        event_id=event_id("notice", operation_id, journal_offset, *content),
        operation_id=operation_id,
        journal_offset=journal_offset,
        event_time=at,
        reason=reason,
        count=count,
        subject=subject,
        partitions=partitions,
        offsets=offsets,
    )
