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

    config = config_for(config_file, table)
    earlier = Bundle.read(start) if start else None
    if earlier:
        original = earlier.manifest
        other_outcome = outcome and outcome != original.outcome
        other_method = method and method != original.method
        if other_outcome or other_method:
            raise BadParameter(f"{start} is a {original.method} bundle for {original.outcome}, and stays one")
        outcome = original.outcome
        method = original.method
        config = config.continuing(original)
    if outcome is None or method is None:
        raise BadParameter("give --outcome and --method, or --from")
    training.prepare_destination(out)
    source = TrainingData(
        settings=Settings.load(settings_file, database=database),
        table=table,
        since=since,
        until=until,
        theatres=theatres,
        procedures=procedures,
    )
    with task_bars() as progress:
        data = source.load(outcome, method, config, progress, earlier.manifest.inputs if earlier else None)
        bundle = training.train(data, method, config, start=earlier, seed=seed, progress=progress)
    training.replace_bundle(out, bundle)
    manifest = bundle.manifest
    report = {
        "bundle": str(out),
        "digest": bundle.digest,
        "outcome": outcome,
        "method": method,
        "provenance": manifest.provenance.lower(),
        "threshold": manifest.threshold,
        **manifest.validation,
    }
    print(json.dumps(report) if as_json else _summary(bundle, out, data.cohort.spec))


def _summary(bundle: "Bundle", out: Path, offered: "InputSpec") -> str:
    """What the bundle was trained on, how it did in validation, and which offered facts it does not use."""
    manifest = bundle.manifest
    validation = manifest.validation

    def figure(name: str) -> str:
        value = validation.get(name)
        bounds = validation["intervals"].get(name)
        text = "undefined" if value is None else f"{value:.3g}"
        if bounds:
            text += f" (95% CI {bounds[0]:.3g} to {bounds[1]:.3g})"
        return text

    lines = [
        f"wrote {out}: {manifest.outcome} by {manifest.method}, digest {bundle.digest[:12]}",
        f"trained on {manifest.provenance.lower()} data: {manifest.trained_on}",
    ]
    for why, count in validation["left_out"].items():
        if count:
            lines.append(f"left out {count:,} operations: {why}")
    for column, count in manifest.parameters.get("implausible", {}).items():
        lines.append(f"took {count:,} implausible values of {column} as missing")
    lines += [
        f"validation, {validation['scheme']}: "
        f"{validation['operations']:,} operations, {validation['events']:,} events",
        f"  AUROC {figure('auroc')}",
        f"  AUPRC {figure('auprc')}",
        f"  Brier score {figure('brier')}",
        f"  Hosmer-Lemeshow {figure('hl')}, p {figure('hl_p')}",
        f"  calibration slope {figure('calibration_slope')}",
        f"  threshold {manifest.threshold:.3g}: sensitivity {figure('sensitivity')}, "
        f"specificity {figure('specificity')}",
    ]
    leading = list(manifest.parameters.get("importance", ()))[:5]
    if leading:
        lines.append(f"most important: {', '.join(leading)}")
    unused = [fact for fact in offered.facts if fact not in manifest.inputs.facts]
    if unused:
        lines.append(f"not used (empty, constant, or set aside by scheme or top): {', '.join(unused)}")
    return "\n".join(lines)
