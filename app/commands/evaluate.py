"""periop evaluate"""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option, Typer

from .flags.common import Database, Json, PolicyFile, SettingsFile
from .flags.selection import OperationIds, Procedures, Processes, Since, Theatres, Until, select

app = Typer()


@app.command()
def evaluate(
    model: Annotated[
        list[str], Option(metavar="BUNDLE", help="A bundle's folder, or shipped:NAME. Repeat it to compare.")
    ],
    out: Annotated[
        Path | None,
        Option(
            dir_okay=False, help="The page; its JSON goes beside it. Default without --json: report.html."
        ),
    ] = None,
    table: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Judge on this table's rows, not the archive.")
    ] = None,
    config: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="What the table's columns mean, if not as in training."),
    ] = None,
    policy: PolicyFile = None,
    budget: Annotated[
        str | None, Option(help="Find the threshold for this many alerts: 0.2/operation or 2/theatre-day.")
    ] = None,
    min_cell: Annotated[int, Option(min=1, help="Suppress groups with fewer outcomes than this.")] = 10,
    draws: Annotated[int, Option(min=20, help="Bootstrap resamples.")] = 500,
    scores: Annotated[
        Path | None,
        Option(dir_okay=False, help="Write each operation's label and last scores as JSON lines."),
    ] = None,
    since: Since = None,
    until: Until = None,
    theatres: Theatres = None,
    procedures: Procedures = None,
    operation_ids: OperationIds = None,
    processes: Processes = None,
    database: Database = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """Judge bundles on operations that they were not trained on, and write a report."""
    from ...evaluation.replay.source import ReplaySource
    from ...evaluation.report import wording
    from ...evaluation.report.burden import Budget
    from ...evaluation.report.findings import Options, judge, score_lines
    from ...evaluation.report.sample import archive_sample, contenders, table_sample
    from ...streams.engine import AlertPolicy
    from ..display.progress import progress_bar
    from ..settings import Settings, read_toml
    from .flags.training_data import read_config

    if out is None and not as_json:
        out = Path("report.html")
    selected = any((since, until, theatres, procedures, operation_ids))
    if table and (budget or selected):
        raise BadParameter("a table has no alerts or theatres: drop --budget and the selection")
    if config and not table:
        raise BadParameter("--config describes a table: name it with --table")
    layout = read_config(config).table
    if config and not layout:
        raise BadParameter(f"{config} has no [table] to say what the columns mean")
    _prepare_outputs(out, scores, inputs=[table, config, policy])

    settings = Settings.load(settings_file, database=database)
    compared = contenders(model)
    options = Options(Budget.parse(budget) if budget else None, min_cell, draws)
    alert_policy = read_toml(policy, AlertPolicy) if policy else AlertPolicy()
    if table:
        key = settings.key() if settings.pseudonym_key else None
        sample = table_sample(table, compared, alert_policy, layout, key)
    else:
        source = ReplaySource(settings.database_url(), [contender.bundle for contender in compared])
        rows = select(source.archive, since, until, theatres, procedures, operation_ids)
        if options.budget:
            options.budget.check(rows)
        with progress_bar("scoring", len(rows)) as progress:
            engine_settings = settings.engine_settings()
            sample = archive_sample(
                source, rows, compared, engine_settings, alert_policy, processes, progress
            )

    report = judge(sample, options)
    if scores:
        scores.write_bytes(score_lines(sample))
    if out:
        from ...evaluation.report.page import page

        out.with_suffix(".json").write_bytes(report.json())
        out.write_text(page(report, sample), "utf-8")
    if as_json:
        print(report.json().decode(), end="")
    else:
        print(*wording.summary(report, sample), f"wrote {out}, and its figures as JSON beside it", sep="\n")


def _prepare_outputs(out: Path | None, scores: Path | None, inputs: list[Path | None]) -> None:
    """Make the folders for the page and the scores. The scores may not overwrite any other file in use."""
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise BadParameter("--out names the HTML page, such as report.html: its JSON is written beside it")
    in_use = [file for file in inputs if file]
    if out:
        in_use += [out, out.with_suffix(".json")]
    if scores and scores.resolve() in map(Path.resolve, in_use):
        raise BadParameter(f"{scores} is already in use here: name another file for --scores")
    for file in filter(None, (out, scores)):
        file.parent.mkdir(parents=True, exist_ok=True)
