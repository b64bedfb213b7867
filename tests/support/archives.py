"""Writing to an archive as the sink would, without Kafka."""

from periop.schemas.outputs import GraphNode
from periop.storage.writes import Batch


def store(archive, entries=(), outputs=()):
    """Graph nodes are left out: they have no place until Kafka gives them an offset."""
    batch = Batch()
    for journalled in entries:
        batch.add_entry(*journalled)
    for event in outputs:
        if not isinstance(event, GraphNode):
            batch.add_output(event)
    with archive.engine.begin() as connection:
        batch.write(connection)
