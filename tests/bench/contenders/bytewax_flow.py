"""Bytewax with all that periop has: its column decoder, its snapshot interval, and one batch for the models.

State is keyed by shard. Keyed by operation, the engine would run once for each, and batch nothing.
"""

from collections import defaultdict
from datetime import timedelta
from pathlib import Path

import bytewax.operators as op
from bytewax.connectors.kafka import KafkaSink, KafkaSinkMessage, KafkaSource
from bytewax.dataflow import Dataflow
from bytewax.recovery import RecoveryConfig, init_db_dir
from bytewax.run import cli_main

from periop.schemas import wire
from periop.schemas.journal import interleave
from periop.streams.engine.operation import Operation
from periop.streams.stages.intake import read_vitals
from periop.streams.stages.scorer import SAVE_AFTER_S
from periop.streams.stages.sequencer import RECORDS_PER_TURN, by_owner

from . import job

SHARD = "all"
"""One for each worker, which gives the largest batches."""

cluster = job.cluster()
names = cluster.topics
engine = job.engine()


def refuse(_record, fault):
    raise fault


def decode(messages):
    parts = defaultdict(list)
    if vitals := [message for message in messages if message.topic == names.vitals]:
        pieces = (vitals[i : i + RECORDS_PER_TURN] for i in range(0, len(vitals), RECORDS_PER_TURN))
        runs = [read_vitals(piece, cluster.framing, job.FOREVER, job.KEY, refuse) for piece in pieces]
        for name, (samples,) in by_owner(names.vitals, runs):
            parts[name] += interleave(samples, ())
    for m in messages if len(vitals) < len(messages) else ():
        if m.topic == names.his:
            parts[m.key.decode()].append((job.fact(m.topic, m.partition, m.offset, m.value),))
    return [(SHARD, parts)]


class Scoring(op.StatefulBatchLogic):
    def __init__(self, saved):
        engine.operations = {name: Operation.restore(state) for name, state in (saved or {}).items()}

    def on_batch(self, values):
        parts = defaultdict(list)
        for decoded in values:
            for name, some in decoded.items():
                parts[name] += some
        return job.fold(engine, parts), self.RETAIN

    def snapshot(self):
        return {name: operation.snapshot() for name, operation in engine.operations.items()}


def message(keyed):
    _, event = keyed
    return KafkaSinkMessage(event.operation_id.encode(), wire.encode(event), topic=names.of(event))


flow = Dataflow("periop")
source = KafkaSource([cluster.broker], [names.vitals, names.his], tail=False, batch_size=20_000)
parts = op.flat_map_batch("decode", op.input("input", flow, source), decode)
events = op.stateful_batch("score", parts, Scoring)
op.output("output", op.map("encode", events, message), KafkaSink([cluster.broker], None))

init_db_dir(Path.cwd(), 1)
with job.measured():
    cli_main(flow, epoch_interval=timedelta(seconds=SAVE_AFTER_S), recovery_config=RecoveryConfig(Path.cwd()))
