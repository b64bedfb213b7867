"""periop registry"""

import json
from typing import TYPE_CHECKING

from typer import Typer

from .flags.common import Json, SettingsFile

if TYPE_CHECKING:
    from ...schemas.registry import Registry

app = Typer(name="registry", help="Keep periop's schemas in a schema registry.", no_args_is_help=True)


@app.command()
def register(settings_file: SettingsFile = None, as_json: Json = False) -> None:
    """Register the input and output schemas, and hold their subjects fully compatible."""
    _show(_registry(settings_file).register(), as_json)


@app.command()
def check(settings_file: SettingsFile = None, as_json: Json = False) -> None:
    """Look the schemas up as a worker does when it starts."""
    _show(_registry(settings_file).check(), as_json)


def _registry(settings_file: SettingsFile) -> "Registry":
    """The schema registry that the settings name. Raises `InvalidInput` if they name none."""
    from ...schemas.record import InvalidInput
    from ...schemas.registry import Registry
    from ..settings import Settings

    framing = Settings.load(settings_file).cluster().framing
    if not isinstance(framing, Registry):
        raise InvalidInput(
            "bad-setting", "name the registry with PERIOP_REGISTRY__URL, or url under [registry]"
        )
    return framing


def _show(ids: dict[str, int], as_json: bool) -> None:
    """Print each subject with the id of its schema."""
    lines = (f"{subject}: schema {schema_id}" for subject, schema_id in ids.items())
    print(json.dumps(ids) if as_json else "\n".join(lines))
