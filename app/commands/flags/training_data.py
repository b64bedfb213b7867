"""Flags that `train` and `study` share, and the data that they name."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option

from ....models.methods import METHODS, MethodName
from ....schemas.outcomes import OutcomeName

if TYPE_CHECKING:
    from ....evaluation.training_config import TrainingConfig
    from ....evaluation.training_set import TrainingSet
    from ....models.cohort import Progress
    from ....models.inputs import InputSpec
    from ...settings import Settings

ConfigFile = Annotated[
    Path | None,
    Option(
        "--config", exists=True, dir_okay=False, help="A TOML file: inputs, table columns, method settings."
    ),
]
TableFile = Annotated[
    Path | None, Option(exists=True, dir_okay=False, help="A CSV or xlsx table, instead of the archive.")
]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="The same data and seed give the same result.")]


def read_config(file: Path | None) -> "TrainingConfig":
    """The training configuration in a TOML file, or the defaults if none is named."""
    from ....evaluation.training_config import TrainingConfig
    from ...settings import read_toml

    return read_toml(file, TrainingConfig) if file else TrainingConfig()


def config_for(file: Path | None, table: Path | None) -> "TrainingConfig":
    """The configuration for learning from this table, or from the archive if there is none."""
    config = read_config(file)
    if config.needs_table and not table:
        raise BadParameter(f"{file} describes a table: name it with --table")
    return config


@dataclass(frozen=True)
class TrainingData:
    """Where to learn from: a table, or else the chosen operations in the settings' archive."""

    settings: "Settings"
    table: Path | None = None
    since: datetime | None = None
    until: datetime | None = None
    theatres: list[str] | None = None
    procedures: list[str] | None = None

    def load(
        self,
        outcome: OutcomeName,
        method: MethodName,
        config: "TrainingConfig",
        progress: "Progress",
        spec: "InputSpec | None" = None,
    ) -> "TrainingSet":
        """Read and label the data. With `spec`, the inputs are an existing bundle's, and not `config`'s."""
        from ....evaluation.table_set import table_set
        from ....evaluation.training_set import training_set
        from .selection import select

        settings = self.settings
        if self.table:
            if METHODS[method].reads_sequences:
                title = METHODS[method].title
                raise BadParameter(
                    f"{title} learns from monitor series, which a table lacks: use the archive"
                )
            if self.since or self.until or self.theatres or self.procedures:
                raise BadParameter("--since, --until, --theatre and --procedure select from the archive only")
            progress("Reading the table", 0, 1)
            key = settings.key() if settings.pseudonym_key else None
            data = table_set(self.table, outcome, config, spec=spec, key=key)
            progress("Reading the table", 1, 1)
            return data
        archive = settings.archive()
        rows = select(archive, self.since, self.until, self.theatres, self.procedures, operation_ids=None)
        engine_settings = settings.engine_settings()
        return training_set(
            archive,
            outcome,
            method,
            config,
            spec=spec,
            rows=rows,
            settings=engine_settings,
            progress=progress,
        )
