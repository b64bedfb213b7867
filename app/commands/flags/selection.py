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
    """Finding none is an error, so that a mistyped filter cannot pass for a clean result."""
    from ....schemas.record import InvalidInput
    from ....storage.archive import Selection

    start, end = (milliseconds(at) if at else None for at in (since, until))
    selection = Selection(start, end, theatres or (), procedures or (), operation_ids or ())
    rows = archive.operations(selection)
    if absent := set(operation_ids or ()) - {row.operation_id for row in rows}:
        raise InvalidInput("bad-setting", f"operation {min(absent)} is not among those selected or archived")
    alone = {f"the theatre {name!r}": Selection(locations=[name]) for name in selection.locations}
    alone |= {f"the procedure {name!r}": Selection(procedures=[name]) for name in selection.procedures}
    for what, one in alone.items():
        if not archive.operations(one):
            raise InvalidInput("bad-setting", f"no operation in the archive has {what}")
    if not rows:
        raise InvalidInput("bad-setting", _why_none(archive.operations()))
    return rows


def _why_none(held: "list[OperationRow]") -> str:
    from ....schemas.record import as_datetime

    if not held:
        return "the archive has no operations"
    first, last = (f"{as_datetime(row.began_at):%Y-%m-%d}" for row in (held[0], held[-1]))
    return f"no operation fits the selection: those in the archive began from {first} to {last}"
