"""Who may see the board: anyone on this machine, or anyone with the password."""

from base64 import b64decode
from hmac import compare_digest
from ipaddress import ip_address

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from yarl import URL

from ...schemas.record import InvalidInput

MIN_PASSWORD_LENGTH = 16
"""Long enough that guessing needs no limit."""

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP")


def is_loopback(host: str) -> bool:
    """Whether the host is a loopback address or `localhost`. No name is looked up."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def guard(host: str, password: str | None) -> Middleware:
    """The middleware that turns away whoever may not see the board.

    Raises `InvalidInput` if the board may not be served on this host with this password.
    """
    if password is None and not is_loopback(host):
        raise InvalidInput(
            "bad-setting",
            f"--host {host} would show patients to the network: set PERIOP_BOARD_PASSWORD "
            "(openssl rand -hex 16 makes one)",
        )
    if password is not None and len(password) < MIN_PASSWORD_LENGTH:
        raise InvalidInput(
            "bad-setting", f"PERIOP_BOARD_PASSWORD needs {MIN_PASSWORD_LENGTH} or more characters"
        )

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if password is None:
            if not _from_this_machine(request):
                raise web.HTTPForbidden(
                    text="Without PERIOP_BOARD_PASSWORD, the board answers only to localhost, unproxied."
                )
        elif not compare_digest(_password_in(request), password.encode()):
            challenge = {"WWW-Authenticate": 'Basic realm="periop board", charset="UTF-8"'}
            raise web.HTTPUnauthorized(headers=challenge, text="The board needs its password.")
        return await handler(request)

    return check


def _from_this_machine(request: web.Request) -> bool:
    """Whether the request is addressed to loopback, and shows no sign of a proxy."""
    # Any web page can point its own name at 127.0.0.1, but the browser then sends that name as Host.
    try:
        host = URL.build(authority=request.headers.get("Host", "")).host or ""
    except ValueError:
        return False
    return is_loopback(host) and not any(header in request.headers for header in _PROXY_HEADERS)


def _password_in(request: web.Request) -> bytes:
    """The password of the request's Basic authentication, whatever the user name. Empty if it has none."""
    scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
    try:
        return b64decode(encoded).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""
