"""A study's results, as Markdown or JSON."""

from collections.abc import Sequence
from typing import Any, NamedTuple

Cell = str | int | float | None


class Estimate(NamedTuple):
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float


class StudyTable(NamedTuple):
    title: str
    columns: tuple[str, ...]
    rows: Sequence[Sequence[Cell | Estimate]]
    note: str = ""

    def markdown(self) -> str:
        lines = [self.columns, ["---"] * len(self.columns), *([_text(c) for c in row] for row in self.rows)]
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return "\n\n".join(part for part in (f"### {self.title}", table, self.note) if part)

    def plain(self) -> dict[str, Any]:
        rows = [dict(zip(self.columns, map(_plain, row), strict=True)) for row in self.rows]
        return {"title": self.title, "rows": rows, "note": self.note}


def _plain(cell: Cell | Estimate) -> Any:
    if isinstance(cell, Estimate):
        return {name: _plain(value) for name, value in cell._asdict().items()}
    return cell if cell == cell else None  # JSON has no NaN


def _text(cell: Cell | Estimate) -> str:
    if isinstance(cell, Estimate):
        return f"{cell.value:z.3f} ({cell.low:z.3f} to {cell.high:z.3f})"
    if isinstance(cell, str):
        return " ".join(cell.split()).replace("|", r"\|").replace("<", r"\<")
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, int):
        return f"{cell:,}"
    return f"{cell:.{1 if abs(cell) >= 2 else 5 if 0 < abs(cell) < 0.01 else 3}f}"
