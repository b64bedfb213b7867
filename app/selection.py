"""Flags that choose archived operations, and a progress bar over them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

from typer import Option

from .options import milliseconds, time_option

if TYPE_CHECKING:
    from ..storage.archive import Archive, OperationRow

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
    from ..schemas.record import InvalidInput
    from ..storage.archive import Selection

    start, end = (milliseconds(at) if at else None for at in (since, until))
    selection = Selection(start, end, theatres or (), procedures or (), operation_ids or ())
    rows = archive.operations(selection)
    if absent := set(operation_ids or ()) - {row.operation_id for row in rows}:
        raise InvalidInput("bad-setting", f"operation {min(absent)} is not among those selected or archived")
    if not rows:
        cause = (
            "the archive has no operations" if selection == Selection() else "no operation fits the selection"
        )
        raise InvalidInput("bad-setting", cause)
    return rows


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """One of `task_bars`. Call what it gives with how many more are done."""
    from .progress import task_bars

    done = 0

    def advance(more: int) -> None:
        nonlocal done
        report(title, done := done + more, total)

    with task_bars() as report:
        advance(0)
        yield advance
