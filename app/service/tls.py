"""TLS for the commands that serve: the HL7 listener and the board."""

import ssl
from pathlib import Path

from ...schemas.record import InvalidInput


def server_tls(
    certificate: Path | None, key: Path | None, client_ca: Path | None = None
) -> ssl.SSLContext | None:
    """A server's TLS context, or None without a certificate.

    With `client_ca`, every client must show a certificate from that authority.
    """
    if certificate is None:
        if key or client_ca:
            raise InvalidInput("bad-setting", "--tls-key and --tls-client-ca need --tls-cert")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key)
    except ssl.SSLError as error:
        raise InvalidInput("bad-setting", f"--tls-cert and its key must be PEM, and match: {error}") from None
    if client_ca:
        try:
            context.load_verify_locations(client_ca)
        except ssl.SSLError as error:
            raise InvalidInput("bad-setting", f"--tls-client-ca must be PEM: {error}") from None
        context.verify_mode = ssl.CERT_REQUIRED
    return context
