"""Everything that a report states, as one record. The page and the JSON are two views of it."""

from typing import Any

import msgspec
import numpy as np

from ...models import metrics
from ...models.metrics import Estimate
from ...schemas.outcomes import LabelRule, OutcomeName
from ...schemas.outputs import Provenance
from ...schemas.record import InvalidInput
from ...streams.engine.policy import Levels
from ..drift import SCORE, Drift, drift, input_names
from .accuracy import AccuracyAtTime, Difference, RiskGroup, calibration_curve, over_time, overall
from .burden import Budget, Burden, burden
from .groups import Cell, Month, months, subgroups
from .sample import Coverage, Sample, label_rule

FORMAT = 1
HEADLINE = ("auroc", "auprc", "brier")


class Options(msgspec.Struct, frozen=True):
    """How a report is made: the alert budget, the smallest count a cell may show, and bootstrap draws."""

    budget: Budget | None = None
    min_cell: int = 10
    draws: int = 500


class Judged(msgspec.Struct):
    """All that a report says of one bundle. `hl` and `hl_p` are the Hosmer-Lemeshow test."""

    name: str
    digest: str
    method: str
    provenance: Provenance
    trained_on: str
    levels: Levels
    figures: dict[str, Estimate]
    hl: float
    hl_p: float
    calibration: list[RiskGroup]
    over_time: list[AccuracyAtTime]
    alerts: Burden | None
    drift: list[Drift]


class Report(msgspec.Struct):
    """The findings on one or more bundles, for one outcome. Its fields are the keys of the JSON."""

    format: int
    outcome: OutcomeName
    label: LabelRule
    selected_from: str
    simulated: bool
    """Whether the operations are, whatever the bundles were trained on."""
    first_at: int | None
    last_at: int | None
    options: Options
    coverage: Coverage
    bundles: list[Judged]
    differences: list[Difference]
    subgroups: dict[str, list[Cell]]
    months: list[Month]

    def json(self) -> bytes:
        """The report as indented JSON. With one bundle, its main figures are also at the top level."""
        top: dict[str, Any] = {}
        if len(self.bundles) == 1:
            (only,) = self.bundles
            top = {name: only.figures[name].value for name in HEADLINE} | {"hl": only.hl, "hl_p": only.hl_p}
        return msgspec.json.format(msgspec.json.encode(top | msgspec.structs.asdict(self))) + b"\n"


def judge(sample: Sample, options: Options) -> Report:
    """Work out every figure of the report. A sample in which no operation can be judged is refused."""
    coverage = sample.coverage()
    if not coverage.evaluated:
        raise InvalidInput(
            "no-labels",
            f"none of the {coverage.selected:,} operations can be evaluated: {coverage.trained_on:,} are of "
            f"patients that a bundle was trained on, {coverage.unscored:,} got no score, and "
            f"{coverage.unlabelled:,} have no known outcome",
        )
    figures, differences = overall(sample, options.draws)
    stages = over_time(sample, options.draws)
    bundles = []
    for index, (name, bundle) in enumerate(sample.contenders):
        manifest = bundle.manifest
        risks = sample.risks[index]
        hl, hl_p = metrics.hosmer_lemeshow(sample.labels, risks)
        bundles.append(
            Judged(
                name=name,
                digest=bundle.digest,
                method=manifest.method,
                provenance=manifest.provenance,
                trained_on=manifest.trained_on,
                levels=sample.policy.levels(manifest.outcome, manifest.threshold),
                figures=figures[index],
                hl=hl,
                hl_p=hl_p,
                calibration=calibration_curve(sample.labels, risks),
                over_time=stages[index],
                alerts=burden(sample, index, options.budget, options.draws),
                drift=_drift(sample, index),
            )
        )
    dates = [subject.date for subject in sample.judged if subject.date is not None]
    first = sample.contenders[0].bundle
    return Report(
        format=FORMAT,
        outcome=first.manifest.outcome,
        label=label_rule(first),
        selected_from=sample.origin.description,
        simulated=sample.origin.provenance is Provenance.SIMULATED,
        first_at=min(dates, default=None),
        last_at=max(dates, default=None),
        options=options,
        coverage=coverage,
        bundles=bundles,
        differences=differences,
        subgroups=subgroups(sample, options.min_cell, options.draws),
        months=months(sample, options.min_cell, options.draws),
    )


def score_lines(sample: Sample) -> bytes:
    """The rows behind the figures, as JSON lines."""
    return msgspec.json.Encoder().encode_lines(
        {
            "operation_id": subject.operation_id,
            "patient": subject.patient,
            "label": subject.label,
            "scores": dict(zip(sample.names, risks, strict=True)),
        }
        for subject, risks in zip(sample.judged, sample.risks.T.tolist(), strict=True)
    )


def _drift(sample: Sample, index: int) -> list[Drift]:
    """How far the scored operations have moved from one contender's training cohort."""
    bundle = sample.contenders[index].bundle
    traces = [sample.traces[index][subject.operation_id] for subject in sample.scored]
    values = np.array([trace.values for trace in traces])
    # A table's rows have factors and no channels, so the names may outnumber the columns.
    columns = dict(zip(input_names(bundle.manifest.inputs), values.T, strict=False))
    columns[SCORE] = np.array([trace.probability for trace in traces])
    return drift(bundle.files, columns, bundle.manifest.validation.get("operations", 0))
