"""Errors that are the user's to fix, as one line. Anything else is our fault and keeps its traceback."""

from aiokafka.errors import KafkaConnectionError, KafkaError
from sqlalchemy.exc import ArgumentError, OperationalError

from ..schemas.record import InvalidInput


def explain(error: BaseException) -> str | None:
    match error:
        case BaseExceptionGroup():
            return explain(error.exceptions[0])
        case InvalidInput() | OSError():
            return str(error)
        case KafkaConnectionError():
            return f"cannot reach Kafka: check --broker ({error})"
        case KafkaError():
            return f"Kafka refused: {error}"
        case OperationalError():
            return f"cannot use the archive: {str(error.orig).splitlines()[0]}"
        case ArgumentError():
            return (
                "--database must be a SQLAlchemy URL, such as postgresql://user@host/periop or sqlite:///a.db"
            )
    return None
