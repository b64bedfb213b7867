"""The `periop` command."""

import gc
import sys
from importlib import import_module
from pkgutil import iter_modules
from typing import Annotated

from typer import Exit, Option, Typer

from . import commands

app = Typer(
    help="Pain and surgical risk scores for operating theatres. Research software, not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,  # they would show local variables, which hold patient data
    rich_markup_mode=None,
)
for module in iter_modules(commands.__path__):
    if not module.ispkg:
        app.add_typer(import_module(f"{commands.__name__}.{module.name}").app)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, Option("--version", help="Show the version and exit.")] = False,
) -> None:
    if version:
        from importlib import metadata

        print(f"periop {metadata.version('periop')}")
        raise Exit


def main() -> None:
    """Run the command line. An error that is the user's to fix ends it with one line, and no traceback."""
    # At Python's own threshold, looking for cycles takes about a fifth of loading torch or importing a file.
    gc.set_threshold(50_000)
    try:
        app()
    except Exception as error:
        from .display.errors import explain

        message = explain(error)
        if message is None:
            raise
        sys.exit(f"periop: {message}")
