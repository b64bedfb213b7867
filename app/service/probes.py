"""/live, /ready and /metrics."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from ...schemas.record import InvalidInput
from ...streams.operating.health import Health

log = logging.getLogger(__name__)

DEFAULT_ADDRESS = "127.0.0.1", 9464


@asynccontextmanager
async def serve_probes(health: Health, address: str | None) -> AsyncIterator[None]:
    """Serve /live, /ready and /metrics until the block ends.

    With no address, a second worker on the host takes any free port, and says which.
    """
    exposition = make_aiohttp_handler()

    async def live(_: web.Request) -> web.Response:
        hung = health.hung()
        return web.json_response({"live": not hung}, status=503 if hung else 200)

    async def ready(_: web.Request) -> web.Response:
        troubles = health.troubles()
        return web.json_response({"ready": not troubles, **troubles}, status=503 if troubles else 200)

    async def metrics(request: web.Request) -> web.StreamResponse:
        health.measure()
        response: web.StreamResponse = await exposition(request)
        return response

    application = web.Application()
    application.add_routes([web.get("/live", live), web.get("/ready", ready), web.get("/metrics", metrics)])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        host, port = _parse_address(address) if address else DEFAULT_ADDRESS
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError:
            if address:
                raise
            await web.TCPSite(runner, host, 0).start()
        bound_host, bound_port = runner.addresses[-1][:2]
        log.info("probes and metrics are at http://%s:%d", bound_host, bound_port)
        yield
    finally:
        await runner.cleanup()


def _parse_address(address: str) -> tuple[str, int]:
    """The host and port in `[HOST:]PORT`. With no host it is loopback."""
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or int(port) > 65_535:
        raise InvalidInput("bad-setting", f"--http is {address!r}: give PORT or HOST:PORT")
    return host.strip("[]") or DEFAULT_ADDRESS[0], int(port)
