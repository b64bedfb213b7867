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

    selection = since, until, theatres, procedures, operation_ids
    out = out or (None if as_json else Path("report.html"))
    if table and (budget or any(selection)):
        raise BadParameter("a table has no alerts or theatres: drop --budget and the selection")
    if config and not table:
        raise BadParameter("--config describes a table: name it with --table")
    layout = read_config(config).table
    if config and not layout:
        raise BadParameter(f"{config} has no [table] to say what the columns mean")
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise BadParameter("--out names the HTML page, such as report.html: its JSON is written beside it")
    others = filter(None, (table, config, policy, out, out and out.with_suffix(".json")))
    if scores and scores.resolve() in map(Path.resolve, others):
        raise BadParameter(f"{scores} is already in use here: name another file for --scores")
    for file in filter(None, (out, scores)):
        file.parent.mkdir(parents=True, exist_ok=True)

    settings, field = Settings.load(settings_file, database=database), contenders(model)
    options = Options(Budget.parse(budget) if budget else None, min_cell, draws)
    rules = read_toml(policy, AlertPolicy) if policy else AlertPolicy()
    if table:
        key = settings.key() if settings.pseudonym_key else None
        sample = table_sample(table, field, rules, layout, key)
    else:
        source = ReplaySource(settings.database_url(), [contender.bundle for contender in field])
        rows = select(source.archive, *selection)
        if options.budget:
            options.budget.check(rows)
        with progress_bar("scoring", len(rows)) as progress:
            engine = settings.engine_settings()
            sample = archive_sample(source, rows, field, engine, rules, processes, progress)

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
