"""periop board"""

from typing import Annotated

from typer import Option, Typer

from .flags.common import Broker, Database, SettingsFile, TlsCert, TlsKey

app = Typer()


@app.command()
def board(
    host: Annotated[str, Option(help="Any address but loopback needs PERIOP_BOARD_PASSWORD.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8080,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    broker: Broker = None,
    database: Database = None,
    settings_file: SettingsFile = None,
) -> None:
    """Serve the live theatre board, with a page for each operation."""
    import asyncio
    import sys

    from ..board import serve_board
    from ..board.access import is_loopback
    from ..service.signals import stop_on_signals
    from ..service.tls import server_tls
    from ..settings import Settings

    settings = Settings.load(settings_file, broker=broker, database=database)
    password = settings.board_password.get_secret_value() if settings.board_password else None
    tls = server_tls(tls_cert, tls_key)

    async def serve() -> None:
        stop = stop_on_signals()
        async with serve_board(
            settings.cluster(), settings.archive(), host, port, password=password, tls=tls
        ) as url:
            if not (tls or is_loopback(host)):
                print("periop: not encrypted: use --tls-cert, or a proxy that adds TLS", file=sys.stderr)
            print(f"The board is at {url}", flush=True)
            await stop.wait()

    asyncio.run(serve())
