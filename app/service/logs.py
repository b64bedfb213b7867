"""A worker's log: one JSON object a line, with nothing in it that came from a patient's record.

An exception's message can quote whatever value tripped it, so only its type and its frames are logged. Faust
and asyncio put such messages in their own lines, so theirs lose their arguments too.
"""

import json
import logging
import time
import traceback
from datetime import UTC, datetime

from aiokafka.errors import KafkaError

QUIET_S = 30.0
"""During an outage each Kafka client would repeat itself ten times a second."""

_HOOKS = "periop.streams.kafka.hooks"  # Faust logs under the names of our subclasses


def _ours(record: logging.LogRecord) -> bool:
    return record.name.startswith("periop") and not record.name.startswith(_HOOKS)


def frames(error: BaseException) -> list[str]:
    lines = [f"{f.filename}:{f.lineno} in {f.name}" for f in traceback.extract_tb(error.__traceback__)]
    lines.append(f"raised {_safe(error)}")
    for cause in getattr(error, "exceptions", None) or filter(None, [error.__cause__]):
        lines += ["because of", *frames(cause)]
    return lines


def _safe(value: object) -> object:
    return value if isinstance(value, int | float | KafkaError) else type(value).__name__


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if _ours(record) or record.name.startswith("aiokafka"):
            message = record.getMessage()
        else:
            message = str(record.msg).partition("\n")[0]
            if isinstance(record.args, tuple) and record.args:
                message = (str(record.msg) % tuple(map(_safe, record.args))).partition("\n")[0]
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
    def __init__(self) -> None:
        self._said_at_s: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        line, now_s = (record.pathname, record.lineno), time.monotonic()
        if not _ours(record) and now_s < self._said_at_s.get(line, -QUIET_S) + QUIET_S:
            return False
        self._said_at_s[line] = now_s
        return True


def log_as_json() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    handler.addFilter(_Unrepeated())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)  # Faust logs payloads below it
    logging.getLogger("periop").setLevel(logging.INFO)
    logging.getLogger(_HOOKS).setLevel(logging.WARNING)
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # it would print the line's arguments
