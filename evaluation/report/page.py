"""A report as one HTML page that needs no other file, script or network."""

from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...models.drawing import Illustration, SvgChart, colour
from ...models.methods import method_named
from ...schemas.outcomes import OUTCOMES
from ..drift import LARGE_PSI, SCORE
from . import charts, wording
from .findings import Report
from .sample import Sample


def page(report: Report, sample: Sample) -> str:
    """The report's HTML, with its charts drawn from `sample` and set inline."""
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
        horizon=OUTCOMES[report.outcome].horizon.title,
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


def _inside(sample: Sample, index: int) -> list[SvgChart]:
    """The figures that a bundle's method draws of its inside."""
    bundle = sample.contenders[index].bundle
    shown = []
    for subject in sample.judged:
        trace = sample.traces[index][subject.operation_id]
        if trace.inputs:
            shown.append(Illustration(trace.inputs, bool(subject.label), trace.probability))
    return method_named(bundle.manifest.method).charts(bundle, shown, colour(index))
