"""A report as one HTML page that needs no other file, script or network."""

from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...models.drawing import Chart, colour
from ..drift import LARGE_PSI, SCORE
from . import charts, wording
from .findings import Report
from .sample import Sample


def page(report: Report, sample: Sample) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (wording.number, wording.span, wording.duration, wording.p_value, wording.day, colour)
    environment.filters |= {function.__name__: function for function in filters}
    return environment.get_template("report.html").render(
        report=report,
        title=wording.outcome(report),
        conclusions=list(wording.conclusions(report)),
        cautions=list(wording.cautions(report, sample)),
        accuracy_charts=charts.accuracy_charts(report, sample),
        time_charts=charts.time_charts(report),
        burden_charts=charts.burden_charts(report),
        month_charts=charts.month_charts(report),
        insides=[_inside(sample, index) for index in range(len(report.bundles))],
        score=SCORE,
        large_drift=LARGE_PSI,
        version=version("periop"),
    )


def _inside(sample: Sample, index: int) -> list[Chart]:
    # Imported here, so that a report on trees never loads torch.
    bundle, traces = sample.contenders[index].bundle, sample.traces[index]
    if bundle.manifest.method == "gbdt":
        from ...models.gbdt import GbdtModel
        from ...models.gbdt.figures import importance_chart, tree_chart

        model = GbdtModel(bundle)
        names, sources, _ = zip(*model.features.columns, strict=True)
        return [importance_chart(model.booster, sources, colour(index)), tree_chart(model.booster, names)]
    from ...models.doseformer import DoseFormerModel
    from ...models.doseformer.figures import doseformer_charts

    kept = ((traces[subject.operation_id], bool(subject.label)) for subject in sample.judged)
    cases = [(trace.inputs, label, trace.probability) for trace, label in kept if trace.inputs]
    return doseformer_charts(DoseFormerModel(bundle), cases)
