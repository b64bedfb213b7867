"""A table with one row for each operation: to train on, or to be scored."""

from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from ..feeds.tabular import read_table
from ..feeds.tabular.cells import FLAGS
from ..models.bundle import Bundle
from ..models.cohort import Case, Cohort
from ..models.inputs import Factor, Facts, FactValue, Inputs, InputSpec
from ..models.roster import Roster
from ..schemas.outcomes import OutcomeName
from ..schemas.outputs import Provenance
from ..schemas.patients import pseudonym
from ..schemas.record import InvalidInput
from ..schemas.timeline import Phase
from ..schemas.units import plain_name
from ..storage.pins import KEY, key_pin
from ..streams.engine.derived import derived
from .input_spec import MIN_SHARE, factors_of
from .provenance import Origin, source_named
from .table_facts import FactColumn, fact_columns
from .table_layout import TableLayout, stored_layout
from .training_config import TrainingConfig
from .training_set import TrainingSet


class ScoredRow(NamedTuple):
    """One row of a table with a bundle's probability for it, which is None if it has too few facts."""

    operation_id: str
    patient: str
    date: int | None
    label: bool | None
    probability: float | None
    inputs: Inputs
    trained_on: bool

    @property
    def facts(self) -> Facts:
        return self.inputs.facts


class _LabelledTable:
    """A table read under its layout: each row's label, patient and date, and the columns of facts."""

    def __init__(self, path: Path, layout: TableLayout | None) -> None:
        if layout is None:
            raise InvalidInput(
                "bad-setting", 'a table needs --config with a [table] that has label = "COLUMN"'
            )
        named = [entry if isinstance(entry, str) else entry.column for entry in layout.factors]
        table = read_table(path, filter(None, [layout.label, layout.patient, layout.date, *named]), layout)
        if not len(table):
            raise InvalidInput("bad-table", f"{path} has no rows under its header")
        negative = {word.lower(): 0.0 for word in layout.negative}
        positive = {word.lower(): 1.0 for word in layout.positive}
        labels = table.flags(layout.label, FLAGS | negative | positive)
        if labels.faults:
            raise InvalidInput("bad-cell", f"{labels.faults[0]}: list it under positive, negative or missing")
        uneven = [fault for fault in table.skipped if "cells" in fault.cause]
        if uneven:
            raise InvalidInput("bad-table", str(uneven[0]))

        # An empty cell is NaN, which alone is not equal to itself.
        self.labels = [bool(label) if label == label else None for label in labels.values.tolist()]
        self.patients = table.texts(layout.patient) if layout.patient else [None] * len(table)
        dates = table.times(layout.date, "UTC", end_of_day=True).strict().tolist() if layout.date else []
        self.dates = [int(date) if date == date else None for date in dates] or [None] * len(table)
        self.columns = fact_columns(table, layout)
        self.layout = layout

    def spec(self) -> InputSpec:
        """The inputs of a bundle that learns from all of the table's facts."""
        factors = [factor for column in self.columns for factor in _factors(column)]
        return InputSpec(tuple(dict.fromkeys(factors)), min_facts=self.layout.min_facts)

    def inputs(self, spec: InputSpec) -> list[Inputs]:
        """Each row as a model sees it: a booked operation that has facts and no bins."""
        if spec.channels:
            raise InvalidInput("bad-setting", "this bundle reads monitor or dose series, which a table lacks")
        rows: list[dict[str, FactValue]] = [{} for _ in self.labels]
        measured = {column.fact for column in self.columns if not column.stands_in}
        numbers = [
            (place, factor.fact)
            for place, factor in enumerate(spec.factors)
            if not factor.cuts and factor.fact in measured
        ]
        self._fill(rows, stand_ins=False)
        rows = [derived(facts) | facts for facts in rows]
        unmeasured = [[fact not in facts for facts in rows] for _, fact in numbers]
        self._fill(rows, stand_ins=True)
        static = np.array([[factor.code(facts) for facts in rows] for factor in spec.factors]).T.copy()
        for (place, _), gaps in zip(numbers, unmeasured, strict=True):
            static[gaps, place] = np.nan  # a grade does not make up for its missing number
        bins = np.empty((0, 0))
        return [
            Inputs(f"row {index + 1}", None, 0, Phase.BOOKED, facts, static[index], bins, 0, 0, 0, False, {})
            for index, facts in enumerate(rows)
        ]

    def digest(self, inputs: Sequence[Inputs]) -> str:
        """A hash of the labelled rows' labels and facts, however the file spelled or ordered them."""
        rows = zip(self.labels, (row.facts for row in inputs), strict=True)
        encoded = (msgspec.msgpack.encode(row, order="sorted") for row in rows if row[0] is not None)
        return sha256(b"".join(sorted(encoded))).hexdigest()

    def _fill(self, rows: list[dict[str, FactValue]], *, stand_ins: bool) -> None:
        """Add the measured columns to each row's facts, or else the stand-ins. A fact's first value stays."""
        for column in self.columns:
            if column.stands_in == stand_ins:
                for facts, value in zip(rows, column.values, strict=True):
                    if value is not None:
                        facts.setdefault(column.fact, value)


def _factors(column: FactColumn) -> list[Factor]:
    """The factors that code a column: by the layout's cuts or grades, or else by the values that it holds."""
    entry = column.entry
    if entry.cuts:
        return [Factor(column.fact, cuts=entry.cuts, monotone=entry.monotone)]
    if entry.grades:
        grades = tuple(plain_name(str(entry.values.get(grade, grade))) for grade in entry.grades)
        return [Factor(column.fact, grades, monotone=entry.monotone)]
    levels: Counter[str] = Counter()
    for value, count in Counter(column.values).items():
        if isinstance(value, str):
            levels[value] += count
        elif isinstance(value, frozenset):
            levels.update(dict.fromkeys(value, count))
    fewest = max(MIN_SHARE * len(column.values), 3)
    return [
        msgspec.structs.replace(factor, monotone=entry.monotone) if factor.equals is None else factor
        for factor in factors_of(column.fact, levels, fewest, several=column.fact == "classes")
    ]


def _scorable(inputs: Inputs, spec: InputSpec) -> bool:
    return sum(fact in inputs.facts for fact in spec.facts) >= spec.min_facts


def table_set(
    path: Path,
    outcome: OutcomeName,
    config: TrainingConfig,
    *,
    spec: InputSpec | None = None,
    key: bytes | None = None,
) -> TrainingSet:
    """Read a table's labelled rows as a cohort to train on.

    With `spec`, the inputs are an existing bundle's. `key` is the site's pseudonym key, if it has one.
    """
    sheet = _LabelledTable(path, config.table)
    spec = spec or sheet.spec()
    if not spec.factors:
        raise InvalidInput("no-inputs", f"{path} has no column to learn from")
    rows = sheet.inputs(spec)
    statics = np.empty((0, len(spec.factors)))
    cases = [
        Case(inputs.operation_id, patient or inputs.operation_id, date, label, (inputs,), statics)
        for inputs, patient, date, label in zip(rows, sheet.patients, sheet.dates, sheet.labels, strict=True)
        if label is not None and _scorable(inputs, spec)
    ]
    unlabelled = sheet.labels.count(None)
    left_out = {"no label": unlabelled, "too few facts": len(rows) - unlabelled - len(cases)}
    named = sorted({case.patient for case in cases if case.patient != case.operation_id})
    simulated = any(source_named(name) == "simulator" for name in named)
    provenance = Provenance.SIMULATED if simulated else Provenance.SITE
    # Anyone can try every hospital number against a digest, so a site's ids are kept only under its key.
    remembered = {name: [pseudonym(name, key)] if key else [] for name in named}
    if config.provenance in ("public", "simulated") or simulated:
        remembered = {name: [name, *hashed] for name, hashed in remembered.items()}
    implausible = {column.entry.column: column.implausible for column in sheet.columns if column.implausible}
    notes = {
        "table": msgspec.to_builtins(sheet.layout),
        "table_digest": sheet.digest(rows),
        "implausible": implausible,
    }
    return TrainingSet(
        cohort=Cohort(outcome, spec, cases),
        origin=Origin(provenance, f"a table of {len(cases):,} operations"),
        left_out=left_out,
        patients=remembered,
        notes=notes,
        columns={column.fact: column.entry.column for column in reversed(sheet.columns)},
        key_pin=key_pin(key)[KEY] if key else None,
    )


def score_table(
    bundle: Bundle, path: Path, layout: TableLayout | None = None, key: bytes | None = None
) -> list[ScoredRow]:
    """Score each row of a table, and tell whether the bundle was trained on it.

    Without `layout`, the table has the columns of the one that the bundle was trained on.
    """
    spec = bundle.manifest.inputs
    try:
        sheet = _LabelledTable(path, layout or stored_layout(bundle.manifest))
    except InvalidInput as why:
        if layout or not stored_layout(bundle.manifest):
            raise
        advice = "It was read like the table that the bundle was trained on: describe your own with --config"
        raise InvalidInput(why.reason, f"{why.message}. {advice}") from None
    rows = sheet.inputs(spec)
    roster = Roster.of(bundle.files)
    same_table = sheet.digest(rows) == bundle.manifest.parameters.get("table_digest")
    scorable = [inputs for inputs in rows if _scorable(inputs, spec)]
    predictions = bundle.model().predict(scorable)
    risks = {
        inputs.operation_id: prediction.probability
        for inputs, prediction in zip(scorable, predictions, strict=True)
    }

    def on_roster(patient: str | None) -> bool:
        return patient is not None and (patient in roster or bool(key and pseudonym(patient, key) in roster))

    return [
        ScoredRow(
            inputs.operation_id,
            patient or inputs.operation_id,
            date,
            label,
            risks.get(inputs.operation_id),
            inputs,
            same_table or on_roster(patient),
        )
        for inputs, patient, date, label in zip(rows, sheet.patients, sheet.dates, sheet.labels, strict=True)
    ]
