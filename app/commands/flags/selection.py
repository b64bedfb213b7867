"""Flags that choose archived operations."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated

from typer import Option

from .common import milliseconds, time_option

if TYPE_CHECKING:
    from ....storage.archive import Archive, OperationRow

Since = Annotated[datetime | None, time_option("Operations that began at or after this.")]
Until = Annotated[datetime | None, time_option("Operations that began before this.")]
Theatres = Annotated[list[str] | None, Option("--theatre", help="Only this theatre. Repeatable.")]
Procedures = Annotated[list[str] | None, Option("--procedure", help="Only this procedure. Repeatable.")]
OperationIds = Annotated[list[str] | None, Option("--operation", help="Only this operation id. Repeatable.")]
Processes = Annotated[int | None, Option(min=1, help="Default: one for each core.")]


def select(
    archive: "Archive",
    since: datetime | None,
    until: datetime | None,
    theatres: list[str] | None,
    procedures: list[str] | None,
    operation_ids: list[str] | None,
) -> "list[OperationRow]":
    """The archived operations that the flags choose.

    Finding none is an error, and so is an id, theatre or procedure that matches nothing, so that a mistyped
    filter cannot pass for a clean result.
    """
    from ....schemas.record import InvalidInput
    from ....storage.archive import Selection

    selection = Selection(
        since=milliseconds(since) if since else None,
        until=milliseconds(until) if until else None,
        locations=theatres or (),
        procedures=procedures or (),
        operation_ids=operation_ids or (),
    )
    rows = archive.operations(selection)
    absent = set(selection.operation_ids) - {row.operation_id for row in rows}
    if absent:
        raise InvalidInput("bad-setting", f"operation {min(absent)} is not among those selected or archived")
    each_alone = {f"the theatre {name!r}": Selection(locations=[name]) for name in selection.locations}
    each_alone |= {f"the procedure {name!r}": Selection(procedures=[name]) for name in selection.procedures}
    for what, alone in each_alone.items():
        if not archive.operations(alone):
            raise InvalidInput("bad-setting", f"no operation in the archive has {what}")
    if not rows:
        raise InvalidInput("bad-setting", _why_none(archive.operations()))
    return rows


def _why_none(archived: "list[OperationRow]") -> str:
    """The message for an empty selection, which says what dates the archive does cover."""
    from ....schemas.record import as_datetime

    if not archived:
        return "the archive has no operations"
    first = f"{as_datetime(archived[0].began_at):%Y-%m-%d}"
    last = f"{as_datetime(archived[-1].began_at):%Y-%m-%d}"
    return f"no operation fits the selection: those in the archive began from {first} to {last}"
