"""periop demo"""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from .simulate import Speed

app = Typer()


@app.command()
def demo(
    operations: Annotated[int, Option(min=1, max=10_000, help="How many in all.")] = 20,
    seed: Annotated[int, Option(min=0, help="Another gives other patients.")] = 3,
    speed: Speed = "120",
    folder: Annotated[
        Path | None,
        Option("--dir", file_okay=False, help="Where archive.db goes. Default: a new temporary one."),
    ] = None,
    board: Annotated[bool, Option(help="Serve the theatre board on loopback.")] = True,
    port: Annotated[int, Option(min=0, max=65_535, help="The board's port. 0 picks a free one.")] = 0,
) -> None:
    """Run simulated operations through the real agents. It needs no server."""
    import logging
    import tempfile

    import uvloop
    from rich.console import Console

    from ...feeds.stream import parse_speed
    from ..service.demo import Demo
    from ..service.signals import stop_on_signals

    pace = parse_speed(speed)
    folder = folder or Path(tempfile.mkdtemp(prefix="periop-demo-"))
    demonstration = Demo(
        operations=operations, seed=seed, speed=pace, folder=folder, port=port if board else None
    )
    logging.basicConfig(level=logging.ERROR)

    async def until_done() -> None:
        await demonstration.run(Console(), stop_on_signals())

    uvloop.run(until_done())
