"""A worker's log: one JSON object a line, with nothing in it that came from a patient's record.

An exception's message can quote whatever value tripped it, so only its type and its frames are logged. Faust
and asyncio put such messages in their own lines, so theirs lose their arguments too.
"""

import asyncio
import json
import logging
import time
import traceback
from datetime import UTC, datetime
from typing import Any

from aiokafka.errors import KafkaError

QUIET_S = 30.0
"""The least time between repeats of a library's line. In an outage each Kafka client logs ten a second."""

_HOOKS = "periop.streams.kafka.hooks"  # Faust logs under the names of our subclasses


def _ours(record: logging.LogRecord) -> bool:
    """Whether periop wrote the line, and not a library."""
    return record.name.startswith("periop") and not record.name.startswith(_HOOKS)


def frames(error: BaseException) -> list[str]:
    """The lines of a traceback that is safe to log: the frames and the type of the error and its causes."""
    stack = traceback.extract_tb(error.__traceback__)
    lines = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in stack]
    lines.append(f"raised {_safe(error)}")
    causes = getattr(error, "exceptions", None) or filter(None, [error.__cause__])
    for cause in causes:
        lines += ["because of", *frames(cause)]
    return lines


def waiting_at(task: "asyncio.Task[Any]") -> str:
    """The chain of calls in which a task is suspended, as places in the code and with no values."""
    places = []
    coroutine: Any = task.get_coro()
    while getattr(coroutine, "cr_frame", None):
        frame = coroutine.cr_frame
        places.append(f"{frame.f_globals['__name__']}:{frame.f_lineno} in {frame.f_code.co_name}")
        coroutine = coroutine.cr_await
    return ", ".join(places)


def _safe(value: object) -> object:
    """A number or a Kafka error as it is. Anything else could be a patient's, and gives only its type."""
    return value if isinstance(value, int | float | KafkaError) else type(value).__name__


class JsonLines(logging.Formatter):
    """Formats a log record as one line of JSON, without anything that could quote a patient's record."""

    def format(self, record: logging.LogRecord) -> str:
        if _ours(record) or record.name.startswith("aiokafka"):
            message = record.getMessage()
        else:
            message = str(record.msg)
            if isinstance(record.args, tuple) and record.args:
                message %= tuple(map(_safe, record.args))
            message = message.partition("\n")[0]
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": message,
        }
        if record.exc_info and record.exc_info[1]:
            line["traceback"] = frames(record.exc_info[1])
        return json.dumps(line)


class _Unrepeated(logging.Filter):
    """Lets each of a library's logging calls through once in `QUIET_S`. periop's own always pass."""

    def __init__(self) -> None:
        self._said_at_s: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        line = (record.pathname, record.lineno)
        now_s = time.monotonic()
        if not _ours(record) and now_s < self._said_at_s.get(line, -QUIET_S) + QUIET_S:
            return False
        self._said_at_s[line] = now_s
        return True


def log_as_json() -> None:
    """Send the process's log to standard error as JSON lines: periop's from INFO up, others' from WARNING."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    handler.addFilter(_Unrepeated())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)  # Faust logs payloads below it
    logging.getLogger("periop").setLevel(logging.INFO)
    logging.getLogger(_HOOKS).setLevel(logging.WARNING)
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # it would print the line's arguments
