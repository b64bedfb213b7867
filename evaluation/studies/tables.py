"""A study's results, as Markdown or JSON."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...models.cohort import Cohort
from ...models.inputs import Floats
from ...models.metrics import Estimate, auprc, auroc, estimate_table

StudyValue = str | int | float | Estimate | None


class StudyTable(NamedTuple):
    """One table of a study, with a note to go under it."""

    title: str
    columns: tuple[str, ...]
    rows: Sequence[Sequence[StudyValue]]
    note: str = ""

    def markdown(self) -> str:
        """The table under its title, with its numbers rounded for reading."""
        rule = ["---"] * len(self.columns)
        body = [[_text(cell) for cell in row] for row in self.rows]
        lines = [self.columns, rule, *body]
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return "\n\n".join(part for part in (f"### {self.title}", table, self.note) if part)

    def plain(self) -> dict[str, Any]:
        """The table as plain values, ready for JSON, with each row keyed by column."""
        rows = [dict(zip(self.columns, map(_plain, row), strict=True)) for row in self.rows]
        return {"title": self.title, "rows": rows, "note": self.note}


def ranking_cells(tested: Cohort, models: Sequence[Floats], draws: int) -> list[list[StudyValue]]:
    """Three cells for each model's probabilities: AUROC, AUPRC, and AUROC less the first model's."""

    def statistic(rows: np.ndarray) -> Floats:
        labels = tested.labels[rows]
        areas = np.array([[auroc(labels, risks[rows]), auprc(labels, risks[rows])] for risks in models])
        return np.column_stack([areas, areas[:, 0] - areas[0, 0]])

    first, *others = estimate_table(statistic, tested.patients, draws)
    return [[*first[:2], None], *(list[StudyValue](row) for row in others)]


def _plain(cell: StudyValue) -> Any:
    if isinstance(cell, Estimate):
        return {name: _plain(value) for name, value in msgspec.structs.asdict(cell).items()}
    return cell if cell == cell else None  # JSON has no NaN


def _text(cell: StudyValue) -> str:
    """A cell as Markdown. The smaller a number is, the more decimal places it gets."""
    if isinstance(cell, Estimate):
        return f"{cell.value:z.3f} ({cell.low:z.3f} to {cell.high:z.3f})"
    if isinstance(cell, str):
        return " ".join(cell.split()).replace("|", r"\|").replace("<", r"\<")
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, int):
        return f"{cell:,}"
    if abs(cell) >= 2:
        return f"{cell:.1f}"
    if 0 < abs(cell) < 0.01:
        return f"{cell:.5f}"
    return f"{cell:.3f}"
