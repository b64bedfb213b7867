from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch

from periop.feeds.simulator import Suite
from periop.models.bundle import Bundle
from periop.models.doseformer import fit
from periop.models.doseformer.network import DoseFormer, Neighbours, Shape, WindowConvolution
from periop.models.doseformer.whole import prefix_log_odds
from periop.models.model import GraphModel
from periop.schemas.outputs import GraphNode
from periop.schemas.record import MINUTE, InvalidInput
from periop.streams.engine import Engine
from support.made_up_cohort import QUICK, bundle_of, cohort
from support.theatre import KEY, T0, only, risks

OTHERS = cohort(12, seed=1)
EVERYTHING = {"members": 2, "shape": {**QUICK["shape"], "shortcut": True, "neighbour_outcomes": True}}


@pytest.fixture(scope="module", params=[{}, EVERYTHING], ids=["paper", "every option"])
def bundle(request):
    return bundle_of(fit(cohort(120), QUICK | request.param))


def sharing_a_memo(case):
    memo = {}
    return [replace(inputs, memo=memo) for inputs in case.moments]


def afresh(model, inputs, **changes):
    return model.predict([replace(inputs, memo={}, **changes)])[0]


def same(one, other):
    return one.probability == pytest.approx(other.probability, abs=1e-12) and one[1:] == other[1:]


def test_stepping_bin_by_bin_matches_the_whole_sequence_pass(bundle):
    model = bundle.model()
    whole = zip(*(prefix_log_odds(member, OTHERS) for member in model.members), strict=True)
    for case, log_odds in zip(OTHERS.cases, whole, strict=True):
        stepped = [model.predict([inputs])[0].probability for inputs in sharing_a_memo(case)]
        expected = model.calibration(np.mean(log_odds, axis=0), np.arange(1, len(stepped) + 1))
        assert stepped == pytest.approx(expected, abs=1e-9)
        assert np.ptp(stepped) > 1e-4


def test_a_score_does_not_depend_on_its_batch(bundle):
    model = bundle.model()
    batch = sorted((inputs for case in OTHERS.cases for inputs in sharing_a_memo(case)), key=lambda i: i.at)
    together = model.predict(batch[:30]) + model.predict(batch[30:])
    assert all(same(found, afresh(model, inputs)) for inputs, found in zip(batch, together, strict=True))


def test_an_open_bin_is_forgotten_and_changed_inputs_are_noticed(bundle):
    model, last = bundle.model(), sharing_a_memo(max(OTHERS.cases, key=lambda case: len(case.moments)))[-1]
    corrected = last.bins.copy()
    corrected[1, 0] = 140
    course = [
        replace(last, bins=last.bins[:0], closed_bins=0),
        replace(last, bins=np.vstack([last.bins[:4], [150, 80, 50, np.nan]]), closed_bins=4),
        replace(last, bins=last.bins[:7], closed_bins=5),
        last,
        last,
        replace(last, bins=corrected),
        replace(last, static=np.array([1, 90, 60.0])),
        replace(last, bins=last.bins[:3], closed_bins=3),
    ]
    expected = [afresh(model, inputs) for inputs in course]
    assert all(map(same, [model.predict([inputs])[0] for inputs in course], expected))
    assert all(map(same, model.predict(course), expected))
    assert expected[5].probability != expected[4].probability


def test_a_new_bin_takes_one_step_however_long_the_operation(bundle):
    model, last = bundle.model(), sharing_a_memo(OTHERS.cases[0])[-1]
    bins, steps = np.tile(last.bins, (40, 1)), []
    model.predict([replace(last, bins=bins[:120], closed_bins=120)])
    model.members[0].network.lstm.register_forward_hook(lambda _, given, __: steps.append(given[0].shape[:2]))
    later = last.static + np.array([0, 0, 600])
    model.predict([replace(last, bins=bins[:121], closed_bins=121, static=later)])
    assert steps == [(1, 1)]


def test_the_intervals_reported_are_those_that_drew_most_attention(bundle):
    model, last = bundle.model(), OTHERS.cases[0].last
    last = replace(last, bins=np.tile(last.bins, (8, 1))[:31], closed_bins=31, at=T0 + 155 * MINUTE)
    shares = np.add.reduceat(model.read(last).attention, np.arange(0, 31, 3))
    leading = np.argsort(-shares)[:3]
    intervals = afresh(model, last).attention
    assert [(i.start - T0) // MINUTE for i in intervals] == list(15 * leading)
    assert [i.end for i in intervals] == [min(i.start + 15 * MINUTE, last.at) for i in intervals]
    assert [i.weight for i in intervals] == pytest.approx(shares[leading], abs=1e-4)


def test_a_finished_operation_becomes_a_neighbour_from_the_next_version_on(bundle):
    model, last = bundle.model(), OTHERS.cases[0].last
    assert isinstance(model, GraphModel)
    before = afresh(model, last, graph_version=6)
    assert before.embedding is None
    node = GraphNode("", "twin", 0, bundle.digest, afresh(model, last, final=True).embedding, "sibling")
    damaged = GraphNode("", "damaged", 0, bundle.digest, b"\xff" * len(node.embedding))
    model.add_nodes(
        [(3, damaged), (4, msgspec.structs.replace(damaged, embedding=b"x")), (5, node), (6, node)]
    )

    assert afresh(model, last, graph_version=5).probability == before.probability
    after = afresh(model, last, graph_version=7)
    assert after.probability != before.probability
    assert (after.similar[0].operation_id, after.similar[0].similarity) == ("twin", 1)
    listed = model.similar(replace(last, graph_version=7, memo={}))
    assert [(n.operation_id, n.had_outcome is None) for n in listed] == [("twin", True)] + [(None, False)] * 3
    assert afresh(model, last, graph_version=7, patient_id="sibling").probability == before.probability
    model.remove_nodes([5])
    assert same(afresh(model, last, graph_version=6), before)


def test_an_edge_fades_out_at_theta_without_a_jump():
    network = DoseFormer(Shape(hidden=4, theta=0.5), 1, 2, 0).double()
    h = torch.tensor([[[1.0, 0, 0, 0]]]).double()

    def moved(cosine):
        node = torch.tensor([[[cosine, (1 - cosine**2) ** 0.5, 0, 0]]], dtype=torch.float64)
        near = Neighbours(node, torch.zeros(1, 1), torch.ones(1, 1, 1, dtype=torch.bool))
        return (network.attend(h, near, network.edges(h, near)[1]) - h).abs().max().item()

    assert moved(0.5 - 1e-9) == 0 and moved(0.5 + 1e-9) < 1e-8 and moved(0.9) > 1e-3


def test_the_banded_matrix_is_a_padded_convolution():
    layer, window = WindowConvolution(7), torch.randn(5, 3, 7, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.conv1d(window.mT, layer.weight, layer.bias, padding=1)
    assert torch.allclose(layer(window.flatten(1)), expected.mT.flatten(1), atol=1e-5)


def test_a_bundle_of_another_layout_or_shape_is_refused(bundle):
    parameters = bundle.manifest.parameters
    for changed in ({"layout": 2}, {"settings": {"shape": {"hidden": 8}}}, {"settings": {"members": 5}}):
        manifest = msgspec.structs.replace(bundle.manifest, parameters=parameters | changed)
        with pytest.raises(InvalidInput, match="not a DoseFormer that periop can run"):
            Bundle.of(manifest, bundle.files).model()


def test_the_shipped_bundle_gives_the_same_events_however_the_journal_is_batched():
    suite = Suite(3, seed=5, sample_period_s=30, minutes=60, late_share=0.5, correction_share=0.3)
    entries = [entry for recording in suite.recordings() for entry in recording.journal("test", KEY, 2**42)]
    at_once, stepped = (Engine([Bundle.read("shipped:pain").model()]) for _ in range(2))
    outputs = at_once.fold(entries)
    assert outputs == [output for entry in entries for output in stepped.fold([entry])]
    assert len(only(GraphNode, outputs)) == 3
    assert sum(event.probability is not None and event.neighbours > 0 for event in risks(outputs)) > 30
