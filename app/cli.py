"""The `periop` command."""

import gc
import sys
from importlib import import_module
from pkgutil import iter_modules

from typer import Typer

from . import commands

app = Typer(
    help="Pain and surgical risk scores for operating theatres. Research software, not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would show local variables, which hold patient data
    rich_markup_mode=None,
)
for module in iter_modules(commands.__path__):
    app.add_typer(import_module(f"{commands.__name__}.{module.name}").app)


def main() -> None:
    # At Python's own threshold, looking for cycles takes a quarter of loading torch or of importing a file.
    gc.set_threshold(50_000)
    try:
        app()
    except Exception as error:
        from .errors import explain

        if (message := explain(error)) is None:
            raise
        sys.exit(f"periop: {message}")
