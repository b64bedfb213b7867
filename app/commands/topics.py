"""periop topics"""

from typing import Annotated

from typer import Option, Typer

from .flags.common import Broker, SettingsFile

app = Typer(name="topics", help="Manage periop's Kafka topics.", no_args_is_help=True)


@app.command()
def create(
    partitions: Annotated[int, Option(min=1, help="The most workers that one role can use.")] = 6,
    broker: Broker = None,
    settings_file: SettingsFile = None,
) -> None:
    """Create the topics that do not exist yet."""
    import asyncio

    from ...streams.kafka.admin import create_topics
    from ..settings import Settings

    cluster = Settings.load(settings_file, broker=broker).cluster()
    created = asyncio.run(create_topics(cluster, partitions))
    print("\n".join(f"created {name}" for name in created) or "all topics exist")
