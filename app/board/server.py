"""The board's pages. Each is whole HTML, which a small script fetches again and merges in place."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from sqlalchemy.exc import SQLAlchemyError
from yarl import URL

from ...schemas.outcomes import OUTCOMES
from ...schemas.timeline import RANK, Phase
from ...storage import recent
from ...storage.archive import Archive
from ...streams.kafka.cluster import Cluster
from ...streams.kafka.wall_clock import wall_clock
from ..display import display_text
from ..display.suite import is_pain
from .access import HEADERS, guard
from .feed import BoardFeed
from .operation_detail import OperationDetails
from .time_chart import TimeChart, sparkline
from .wall import Wall

PAGE_SIZE = 50

_FOLDER = Path(__file__).parent
_templates = Environment(
    loader=FileSystemLoader(_FOLDER / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {"words": display_text, "sparkline": sparkline, "Phase": Phase, "RANK": RANK}
_templates.globals["usual_pain"] = next(filter(is_pain, OUTCOMES))
_templates.filters["factor"] = display_text.factor


class Pages:
    """The board's request handlers, one for each page."""

    def __init__(self, feed: BoardFeed, archive: Archive, now: Callable[[], int]) -> None:
        self._feed = feed
        self._archive = archive
        self._now = now
        self._details = OperationDetails(archive)

    async def wall(self, request: web.Request) -> web.Response:
        """The open operations. `?theatre=NAME` and `?alerts` narrow them."""
        only = request.query.getall("theatre", [])
        alerts_only = "alerts" in request.query
        wall = Wall.of(self._feed.suite.open_operations(self._now()), self._feed.theatres, only, alerts_only)
        return self._page("wall", wall=wall, alerts_only=alerts_only, only=only)

    async def operation(self, request: web.Request) -> web.Response:
        """The operation that `?id=` names, with its chart and the reasons for its scores."""
        # The id is in the query, because a browser would rewrite some ids, such as "..", in a path.
        operation_id = _identifier(request, "id")
        detail = await asyncio.to_thread(self._details.read, operation_id)
        if detail is None:
            return self._page("notice", 404, heading="No such operation", detail=operation_id)
        return self._page("operation", detail=detail, timeline=TimeChart(detail, self._now()))

    async def operations(self, request: web.Request) -> web.Response:
        """One page of the archive's operations, newest first. `?before=ID` gives those after that row."""

        def read() -> list[recent.JournalHead]:
            before = recent.heads(self._archive, ids=[_identifier(request, "before")])
            return recent.latest(self._archive, PAGE_SIZE + 1, before[0] if before else None)

        heads = await asyncio.to_thread(read)
        return self._page("operations", heads=heads[:PAGE_SIZE], more=len(heads) > PAGE_SIZE)

    @web.middleware
    async def without_archive(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Answer with a notice, which reloads itself, when a page cannot read the archive."""
        try:
            return await handler(request)
        except SQLAlchemyError:
            return self._page("notice", 503, heading="The archive does not answer", detail="Trying again.")

    def _page(self, name: str, status: int = 200, **shown: Any) -> web.Response:
        """Render the named template, with the clock and the warnings that every page has."""
        feed = self._feed
        html = _templates.get_template(f"{name}.html").render(
            shown, now=self._now(), warnings=feed.warnings, current=feed.follower.current
        )
        return web.Response(text=html, status=status, content_type="text/html")


def _identifier(request: web.Request, name: str) -> str:
    """The operation id in a query parameter. Empty if the parameter is absent."""
    text = request.query.get(name, "")
    if "\0" in text:
        raise web.HTTPBadRequest(text="An operation's id cannot hold a NUL.")
    return text


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)


@asynccontextmanager
async def serve_board(
    cluster: Cluster,
    archive: Archive,
    host: str = "127.0.0.1",
    port: int = 0,
    now: Callable[[], int] = wall_clock,
    *,
    password: str | None = None,
    tls: ssl.SSLContext | None = None,
) -> AsyncIterator[str]:
    """Serve the board until the block ends, and give its URL. Port 0 takes any that is free."""
    feed = BoardFeed(cluster, archive, now)
    pages = Pages(feed, archive, now)
    app = web.Application(middlewares=[guard(host, password), pages.without_archive])
    app.on_response_prepare.append(_add_headers)
    app.router.add_get("/", pages.wall)
    app.router.add_get("/operation", pages.operation)
    app.router.add_get("/operations", pages.operations)
    app.router.add_static("/static", _FOLDER / "static")
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)  # a URL names an operation
    await runner.setup()
    feeding = asyncio.create_task(feed.run())
    try:
        await web.TCPSite(runner, host, port, ssl_context=tls).start()
        bound_port = runner.addresses[0][1]
        yield str(URL.build(scheme="https" if tls else "http", host=host, port=bound_port, path="/"))
    finally:
        feeding.cancel()
        await runner.cleanup()
        with suppress(asyncio.CancelledError):
            await feeding
