import numpy as np
import pytest

from periop.models.doseformer import graph as module
from periop.models.doseformer.graph import EMBEDDING, NONE, Graph

COHORT, K = 300, 8


def points(count, seed):
    """Embeddings of 16 numbers that vary in 5 ways, as trained ones vary in only a few."""
    mixing = np.random.default_rng(0).normal(size=(5, 16))
    return (np.random.default_rng(seed).normal(size=(count, 5)) @ mixing).astype(EMBEDDING)


def grown(nodes, chunk=10**6, first=0):
    graph = Graph.of_cohort(points(COHORT, 1), [f"p{n}" for n in range(COHORT)], np.arange(COHORT) % 2)
    for at in range(first, len(nodes), chunk):
        offsets = np.arange(at, min(at + chunk, len(nodes)))
        graph.add(offsets, nodes[offsets], graph.owners_of([f"q{n}" for n in offsets]))
        found(graph, nodes[:1], at)
    return graph


def found(graph, queries, versions, patient="stranger"):
    owners, versions = graph.owners_of([patient] * len(queries)), np.broadcast_to(versions, len(queries))
    return graph.nearest(queries, owners, versions, K)


def recall(graph, nodes, version):
    queries, held = points(50, 3).astype(float), np.vstack([points(COHORT, 1), nodes[:version]]).astype(float)
    true = np.argsort(-queries @ (held / np.linalg.norm(held, axis=1, keepdims=True)).T)[:, :K]
    return np.mean([np.isin(*pair) for pair in zip(true, found(graph, queries, version), strict=True)])


def test_a_small_graph_is_searched_whole_and_a_large_one_nearly_as_well():
    nodes = points(20_000, 2)
    graph = grown(nodes)
    assert recall(graph, nodes, 3_000) > 0.98  # rounded directions may swap two that are all but equally near
    assert recall(graph, nodes, 20_000) > 0.9


@pytest.mark.parametrize("version", [0, 500, 3_796, 3_797, 9_000])
def test_a_version_does_not_depend_on_later_nodes_or_on_how_nodes_came(version):
    nodes, queries = points(12_000, 2), points(40, 3)
    expected = found(grown(nodes[:version]), queries, version)
    graph = grown(nodes, chunk=700)
    assert (found(graph, queries, version) == expected).all()
    mixed = np.where(np.arange(40) % 2, version, 11_000)
    assert (found(graph, queries, mixed)[1::2] == expected[1::2]).all()


def test_a_version_holds_only_the_latest_nodes_whether_or_not_older_ones_were_dropped(monkeypatch):
    monkeypatch.setattr(module, "MAX_GRAPH_NODES", 1_000)
    nodes, queries = points(6_000, 2), points(40, 3)
    full, started_late, pruned = grown(nodes), grown(nodes, first=5_000), grown(nodes)
    pruned.remove(range(4_500))
    offsets = [graph.offsets[found(graph, queries, 6_000)] for graph in (full, started_late, pruned)]
    assert (offsets[0] == offsets[1]).all() and (offsets[0] == offsets[2]).all()
    assert offsets[0][offsets[0] >= 0].min() >= 5_000


@pytest.mark.parametrize("size", [100, 9_000])
def test_a_patient_is_not_their_own_neighbour(size):
    nodes = points(size, 2)
    graph = grown(nodes)
    for embedding, patient, row in ((points(COHORT, 1)[7], "p7", 7), (nodes[50], "q50", COHORT + 50)):
        assert found(graph, embedding[None], size)[0, 0] == row
        assert row not in found(graph, embedding[None], size, patient)


def test_a_graph_with_too_few_nodes_says_so():
    graph = Graph.of_cohort(points(3, 1), ["a", "b", "c"], np.ones(3))
    [rows] = found(graph, points(1, 3), 0, "a")
    assert sorted(rows[:2]) == [1, 2] and (rows[2:] == NONE).all()


def test_two_cohorts_do_not_give_one_patient_the_same_number():
    one, other = (Graph.of_cohort(points(2, 1), ["a", second], np.ones(2)) for second in "bc")
    assert one.owners[0] != other.owners[0]
