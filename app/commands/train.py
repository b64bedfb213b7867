"""periop train"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option, Typer

from ...models.methods import MethodName
from ...schemas.outcomes import OutcomeName
from .flags.common import Database, Json, SettingsFile
from .flags.selection import Procedures, Since, Theatres, Until
from .flags.training_data import ConfigFile, Seed, TableFile, TrainingData, config_for

if TYPE_CHECKING:
    from ...models.bundle import Bundle
    from ...models.inputs import InputSpec

app = Typer()


@app.command()
def train(
    out: Annotated[Path, Option(metavar="BUNDLE", help="The folder to write.")],
    outcome: Annotated[OutcomeName | None, Option(help="Needed unless --from gives it.")] = None,
    method: Annotated[MethodName | None, Option(help="Needed unless --from gives it.")] = None,
    config_file: ConfigFile = None,
    table: TableFile = None,
    start: Annotated[
        str | None, Option("--from", metavar="BUNDLE", help="Recalibrate or fine-tune this bundle.")
    ] = None,
    seed: Seed = 0,
    since: Since = None,
    until: Until = None,
    theatres: Theatres = None,
    procedures: Procedures = None,
    database: Database = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """Train and validate a bundle, from the archive or a table."""
    from ...evaluation import training
    from ...models.bundle import Bundle
    from ..display.progress import task_bars
    from ..settings import Settings

    config, earlier = config_for(config_file, table), Bundle.read(start) if start else None
    if earlier:
        was = earlier.manifest
        if (outcome or was.outcome, method or was.method) != (was.outcome, was.method):
            raise BadParameter(f"{start} is a {was.method} bundle for {was.outcome}, and stays one")
        outcome, method, config = was.outcome, was.method, config.continuing(was)
    if outcome is None or method is None:
        raise BadParameter("give --outcome and --method, or --from")
    training.prepare_destination(out)
    source = TrainingData(
        Settings.load(settings_file, database=database), table, since, until, theatres, procedures
    )
    with task_bars() as progress:
        data = source.load(outcome, method, config, progress, earlier.manifest.inputs if earlier else None)
        bundle = training.train(data, method, config, start=earlier, seed=seed, progress=progress)
    training.replace_bundle(out, bundle)
    manifest = bundle.manifest
    about = {"bundle": str(out), "digest": bundle.digest, "outcome": outcome, "method": method}
    about["provenance"] = manifest.provenance.lower()
    report = about | {"threshold": manifest.threshold} | manifest.validation
    print(json.dumps(report) if as_json else _summary(bundle, out, data.cohort.spec))


def _summary(bundle: "Bundle", out: Path, offered: "InputSpec") -> str:
    manifest, found = bundle.manifest, bundle.manifest.validation

    def figure(name: str) -> str:
        value, bounds = found.get(name), found["intervals"].get(name)
        text = "undefined" if value is None else f"{value:.3g}"
        return text + (f" (95% CI {bounds[0]:.3g} to {bounds[1]:.3g})" if bounds else "")

    lines = [
        f"wrote {out}: {manifest.outcome} by {manifest.method}, digest {bundle.digest[:12]}",
        f"trained on {manifest.provenance.lower()} data: {manifest.trained_on}",
        *(f"left out {count:,} operations: {why}" for why, count in found["left_out"].items() if count),
        *(
            f"took {count:,} implausible values of {column} as missing"
            for column, count in manifest.parameters.get("implausible", {}).items()
        ),
        f"validation, {found['scheme']}: {found['operations']:,} operations, {found['events']:,} events",
        f"  AUROC {figure('auroc')}",
        f"  AUPRC {figure('auprc')}",
        f"  Brier score {figure('brier')}",
        f"  Hosmer-Lemeshow {figure('hl')}, p {figure('hl_p')}",
        f"  calibration slope {figure('calibration_slope')}",
        f"  threshold {manifest.threshold:.3g}: sensitivity {figure('sensitivity')}, "
        f"specificity {figure('specificity')}",
    ]
    if leading := list(manifest.parameters.get("importance", ()))[:5]:
        lines.append(f"most important: {', '.join(leading)}")
    if unused := [fact for fact in offered.facts if fact not in manifest.inputs.facts]:
        lines.append(f"not used (empty, constant, or set aside by scheme or top): {', '.join(unused)}")
    return "\n".join(lines)
