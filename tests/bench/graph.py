"""What a DoseFormer score costs as the graph grows and an operation goes on: python tests/bench/graph.py"""

import json
from dataclasses import replace
from statistics import median
from time import process_time

import numpy as np
from threadpoolctl import threadpool_limits

from periop.feeds.simulator import Suite
from periop.models.bundle import Bundle
from periop.models.doseformer.graph import EMBEDDING, Graph
from periop.schemas.outputs import GraphNode
from periop.streams.engine import Engine

OPERATIONS = 256
SMALL, LARGE = 1_000, 100_000


def last_inputs(bundle, minutes):
    """Each simulated operation's last inputs, as the engine gives them."""
    model, seen = bundle.model(), {}
    predict = model.predict
    model.predict = lambda batch: seen.update({one.operation_id: one for one in batch}) or predict(batch)
    suite = Suite(OPERATIONS, seed=2, sample_period_s=60, minutes=minutes)
    journals = (recording.journal("bench", b"bench", 2**42) for recording in suite.recordings())
    Engine([model]).fold(entry for journal in journals for entry in journal)
    return list(seen.values())


def with_nodes(bundle, count):
    """A cohort of 500, and finished operations that are scattered between the bundle's own."""
    model, random = bundle.model(), np.random.default_rng(0)
    parts = []
    for member in model.members:
        graph = member.graph
        cohort = graph.embeddings[: graph.cohort_size].astype(float)
        member.graph = Graph(graph.embeddings[:500], graph.owners[:500], graph.outcomes[:500], graph.salt)
        one, other = random.choice(cohort, (2, count - 500))
        parts.append(0.8 * one + 0.2 * other)
    embeddings = np.hstack(parts).astype(EMBEDDING)
    model.add_nodes(
        [(n, GraphNode("", f"past-{n}", 0, "", row.tobytes())) for n, row in enumerate(embeddings)]
    )
    return model


def step_ms(model, operations, version, bins):
    """CPU time of one score after one more bin. As when live, each operation has a version of its own."""
    opened = [
        replace(one, graph_version=max(version - n, 0), memo={}, final=False)
        for n, one in enumerate(operations)
    ]
    times = []
    for count in range(bins - 10, bins + 1):
        batch = [replace(one, bins=one.bins[:count], closed_bins=count) for one in opened]
        began = process_time()
        model.predict(batch)
        times.append(process_time() - began)
    return 1e3 * median(times[1:]) / len(operations)


def recall(model, operations, version):
    """The share of the true nearest nodes that the search finds."""
    graph, count = model.members[0].graph, model.settings.shape.neighbours
    queries = np.array([model.read(one).embedding for one in operations])
    found = graph.nearest(queries, np.zeros(len(queries), int), np.full(len(queries), version), count)
    nodes = graph.embeddings[: graph.cohort_size + version].astype(np.float32)
    true = (queries @ (nodes / np.linalg.norm(nodes, axis=1, keepdims=True)).T).argpartition(-count)[
        :, -count:
    ]
    return float(np.mean([np.isin(wanted, got).mean() for wanted, got in zip(true, found, strict=True)]))


def measure():
    threadpool_limits(1)  # as a worker does: idle threads spin, and would count as CPU time
    bundle = Bundle.read("shipped:pain")
    usual, long = last_inputs(bundle, 150), last_inputs(bundle, 660)
    small, large = with_nodes(bundle, SMALL), with_nodes(bundle, LARGE)
    figures = {
        "ms_1k": step_ms(small, usual, SMALL - 500, 24),
        "ms_100k": step_ms(large, usual, LARGE - 500, 24),
        "ms_1k_hour_ten": step_ms(small, long, SMALL - 500, 124),
        "ms_1k_alone": step_ms(small, usual[:1], SMALL - 500, 24),
        "ms_shipped": step_ms(bundle.model(), usual, 0, 24),
        "recall_100k": recall(large, usual, LARGE - 500),
    }
    return figures | {"graph_100k_vs_1k": figures["ms_100k"] / figures["ms_1k"]}


def graph_100k_vs_1k():
    return measure()["graph_100k_vs_1k"]


if __name__ == "__main__":
    print(json.dumps({name: round(value, 3) for name, value in measure().items()}, indent=2))
