"""periop study"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option, Typer

from ...models.methods import MethodName
from ...schemas.outcomes import OutcomeName
from .flags.common import Database, Json, SettingsFile
from .flags.training_data import ConfigFile, Seed, TableFile, TrainingData, config_for

if TYPE_CHECKING:
    from ...evaluation.studies.tables import StudyTable
    from ...evaluation.training_config import TrainingConfig
    from ...evaluation.training_set import TrainingSet
    from ...models.cohort import Cohort, Progress

app = Typer(name="study", help="Regenerate a paper's tables on your data, as Markdown.", no_args_is_help=True)

OutcomeOption = Annotated[OutcomeName, Option(help="What to predict.")]
TestDatabase = Annotated[
    str | None, Option(help="Train on all of the data and test on this archive, instead of splitting.")
]
Figures = Annotated[
    Path | None, Option(file_okay=False, help="Also draw the paper's figures in this folder.")
]


@app.command()
def nl_src(
    outcome: OutcomeOption = "death-30d",
    config_file: ConfigFile = None,
    table: TableFile = None,
    modes: Annotated[
        list[str] | None, Option("--mode", help="10-fold, 6-fold, 2:1 or 1:2. Repeatable. Default: all four.")
    ] = None,
    test_database: TestDatabase = None,
    figures: Figures = None,
    seed: Seed = 0,
    database: Database = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """Baselines and published scores under each training mode, the top 15, importance and interactions."""
    from ...evaluation.studies import nl_src as paper
    from ...models.gbdt.settings import read_settings
    from ..display.progress import task_bars
    from ..settings import Settings

    config = config_for(config_file, table)
    source = TrainingData(Settings.load(settings_file, database=database), table)
    gbdt_settings = read_settings(config.settings("gbdt"))
    for mode in modes or ():
        if mode not in paper.MODES:
            raise BadParameter(f"--mode is one of {', '.join(paper.MODES)}")
    with task_bars() as progress:
        data, test = _cohorts(source, test_database, outcome, "gbdt", config, progress)
        findings = paper.study(
            data.cohort, gbdt_settings, modes or (), test=test, seed=seed, progress=progress
        )
    if figures:
        paper.draw(findings.model, figures)
    _print_tables(findings.tables, data, config, as_json)


@app.command()
def doseformer(
    outcome: OutcomeOption = "pain",
    config_file: ConfigFile = None,
    test_database: TestDatabase = None,
    figures: Figures = None,
    seed: Seed = 0,
    database: Database = None,
    settings_file: SettingsFile = None,
    as_json: Json = False,
) -> None:
    """Nine baselines and the ablations, with spread and paired tests."""
    from ...evaluation.studies.doseformer import study
    from ..display.progress import task_bars
    from ..settings import Settings

    config = config_for(config_file, table=None)
    source = TrainingData(Settings.load(settings_file, database=database))
    with task_bars() as progress:
        data, test = _cohorts(source, test_database, outcome, "doseformer", config, progress)
        tables = study(
            data.cohort,
            config.settings("doseformer"),
            test=test,
            seed=seed,
            progress=progress,
            figures=figures,
        )
    _print_tables(tables, data, config, as_json)


def _cohorts(
    source: TrainingData,
    test_database: str | None,
    outcome: OutcomeName,
    method: MethodName,
    config: "TrainingConfig",
    progress: "Progress",
) -> "tuple[TrainingSet, Cohort | None]":
    """The data to train on and, given a test archive, its operations on patients that the data lacks."""
    from pydantic import SecretStr

    from ...evaluation.training import check, unseen

    data = source.load(outcome, method, config, progress)
    check(data, config)
    if test_database is None:
        return data, None
    test_settings = source.settings.model_copy(update={"database": SecretStr(test_database)})
    test_data = TrainingData(test_settings).load(outcome, method, config, progress, data.cohort.spec)
    return data, unseen(test_data.cohort, data.cohort)


def _print_tables(
    tables: "Sequence[StudyTable]", data: "TrainingSet", config: "TrainingConfig", as_json: bool
) -> None:
    """Print a study's tables as Markdown or JSON, headed by the outcome and where the data came from."""
    origin = data.origin.stated(config.provenance, config.trained_on)
    about = {
        "outcome": data.cohort.outcome,
        "provenance": origin.provenance.lower(),
        "data": origin.description,
    }
    if as_json:
        print(json.dumps(about | {"tables": [table.plain() for table in tables]}))
    else:
        heading = "## {outcome}, on {provenance} data\n\n{data}".format_map(about)
        print(heading, *(table.markdown() for table in tables), sep="\n\n")
