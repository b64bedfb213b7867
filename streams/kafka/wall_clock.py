"""The time of day. The engine never reads it."""

import time


def wall_clock() -> int:
    """The time now, in milliseconds since the Unix epoch."""
    return time.time_ns() // 1_000_000
