"""The theatre board: a read-only web display of the risk topics and the archive."""

from .server import serve_board

__all__ = ["serve_board"]
