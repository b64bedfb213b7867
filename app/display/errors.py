"""Errors that are the user's to fix, as one line. Anything else is our fault and keeps its traceback."""

from aiokafka.errors import KafkaConnectionError, KafkaError
from sqlalchemy.exc import ArgumentError, DBAPIError

from ...schemas.record import InvalidInput
from ...storage.database import first_line, refuses_row


def explain(error: BaseException) -> str | None:
    """One line that tells the user what went wrong, or None if the fault is periop's own."""
    match error:
        case BaseExceptionGroup():
            return explain(error.exceptions[0])
        case TimeoutError():
            return str(error) or "there was no answer in time"
        case InvalidInput() | OSError():
            return str(error)
        case KafkaConnectionError():
            return f"cannot reach Kafka: check --broker ({error})"
        case KafkaError():
            return f"Kafka refused: {error}"
        case DBAPIError() if not refuses_row(error):
            return f"cannot use the archive: {first_line(error)}"
        case ArgumentError():
            return (
                "--database must be a SQLAlchemy URL, such as postgresql://user@host/periop or sqlite:///a.db"
            )
    return None
