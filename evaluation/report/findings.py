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
    budget: Budget | None = None
    min_cell: int = 10
    draws: int = 500


class Judged(msgspec.Struct):
    """One bundle."""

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
        """With one bundle, its main figures are also at the top level."""
        top: dict[str, Any] = {}
        if len(self.bundles) == 1:
            (only,) = self.bundles
            top = {name: only.figures[name].value for name in HEADLINE} | {"hl": only.hl, "hl_p": only.hl_p}
        return msgspec.json.format(msgspec.json.encode(top | msgspec.structs.asdict(self))) + b"\n"


def judge(sample: Sample, options: Options) -> Report:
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
        manifest, risks = bundle.manifest, sample.risks[index]
        bundles.append(
            Judged(
                name,
                bundle.digest,
                manifest.method,
                manifest.provenance,
                manifest.trained_on,
                sample.policy.levels(manifest.outcome, manifest.threshold),
                figures[index],
                *metrics.hosmer_lemeshow(sample.labels, risks),
                calibration_curve(sample.labels, risks),
                stages[index],
                burden(sample, index, options.budget, options.draws),
                _drift(sample, index),
            )
        )
    dates = [subject.date for subject in sample.judged if subject.date is not None]
    first = sample.contenders[0].bundle
    return Report(
        FORMAT,
        first.manifest.outcome,
        label_rule(first),
        sample.origin.description,
        sample.origin.provenance is Provenance.SIMULATED,
        min(dates, default=None),
        max(dates, default=None),
        options,
        coverage,
        bundles,
        differences,
        subgroups(sample, options.min_cell, options.draws),
        months(sample, options.min_cell, options.draws),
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
    bundle = sample.contenders[index].bundle
    traces = [sample.traces[index][subject.operation_id] for subject in sample.scored]
    # A table's rows have factors and no channels, so the names may outnumber the columns.
    columns = dict(
        zip(input_names(bundle.manifest.inputs), np.array([t.values for t in traces]).T, strict=False)
    )
    columns[SCORE] = np.array([trace.probability for trace in traces])
    return drift(bundle.files, columns, bundle.manifest.validation.get("operations", 0))
