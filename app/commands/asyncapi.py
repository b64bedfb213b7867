"""periop asyncapi"""

from typer import Typer

from .flags.common import Broker, SettingsFile

app = Typer()


@app.command()
def asyncapi(broker: Broker = None, settings_file: SettingsFile = None) -> None:
    """Print the AsyncAPI document for this installation's topics, as JSON."""
    import json

    from ..display.asyncapi import document
    from ..settings import Settings

    cluster = Settings.load(settings_file, broker=broker).cluster()
    print(json.dumps(document(cluster), indent=2))
