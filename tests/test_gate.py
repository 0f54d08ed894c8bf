"""What opens the gate: the boost, the echo and the labels' bias, against float64 oracles."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import expit, logit
from support import T3, draw, normal
from torch.nn import functional as F

import labelnoise_toolkit as lt
from labelnoise_toolkit.relabel.bias import LabelBias
from labelnoise_toolkit.relabel.gate import Gate, echo
from labelnoise_toolkit.relabel.memorisation import Memorisation, PairedMemorisation, fingerprints


@pytest.mark.parametrize("planted", [0, 0.7, 3])
def test_the_boost_solves_its_equation_and_finds_a_planted_one(planted):
    part, honest = Memorisation(0.2), 2 * normal(6000, 4)
    slots, labels = part.slots(torch.arange(200, 6200)), F.one_hot(draw(honest.softmax(1))).double()
    trained = part.is_trained(slots)
    logits = honest + planted * labels * trained[:, None]
    part.observe(slots, logits, labels)
    agreement = (logits.softmax(1) * labels).sum(1).numpy()
    held, rest = agreement[~trained], agreement[trained]
    error = max(held.std(), rest.std()) * math.sqrt(len(held) + 100) / len(held)
    bound, low = part.measure(2.0), held.mean() + 2 * max(held.std(), rest.std()) * 10 / len(held)
    for found, wanted in (part.boost, low), (bound, held.mean() + 2 * error):
        exact = brentq(lambda boost, wanted=wanted: expit(logit(rest) - boost).mean() - wanted, -5, 9)
        assert found.item() == pytest.approx(max(exact, 0), abs=8 / 2**9)
    assert part.boost.item() == pytest.approx(planted, abs=0.2) and (bound > 0) == (planted > 0)


@pytest.mark.parametrize("wrong_if_held_out", [0.2, 0.4])
@pytest.mark.parametrize("planted", [0.0, 1.0])
def test_first_visits_take_the_held_out_rows_luck_out_of_the_boost(wrong_if_held_out, planted):
    paired, unpaired, honest = PairedMemorisation(0.1), Memorisation(0.1), 2 * normal(6000, 4)
    slots = paired.slots(torch.arange(200, 6200))
    trained = paired.is_trained(slots)
    wrong = torch.arange(6000) % 100 < 100 * torch.where(trained, 0.3, wrong_if_held_out)
    labels = F.one_hot((honest.argmax(1) + wrong) % 4).double()
    visits = honest + 0.3 * normal(6000, 4, seed=1), honest + planted * labels * trained[:, None]
    for part in paired, unpaired:
        for logits in visits:
            part.observe(slots, logits, labels)
        part.measure(0)
    first, latest = ((logits.softmax(1) * labels).sum(1).numpy() for logits in visits)
    slope = np.polyfit(first[trained], latest[trained], 1)[0]
    wanted = latest[~trained].mean() - slope * (first[~trained].mean() - first[trained].mean())
    exact = brentq(lambda boost: expit(logit(latest[trained]) - boost).mean() - wanted, -5, 9)
    assert paired.boost.item() == pytest.approx(max(exact, 0), abs=8 / 2**9)
    assert paired.boost.item() == pytest.approx(planted, abs=0.1)
    assert abs(unpaired.boost.item() - planted) > 0.25 or (planted, wrong_if_held_out) == (0, 0.2)


def test_nothing_is_measured_without_labelled_rows_on_both_sides():
    part = Memorisation(0.05)
    slots = part.slots(torch.arange(5000))
    part.observe(
        slots, torch.tensor([[9.0, 0]]).expand(5000, 2), torch.tensor([1.0, 0]) * part.is_trained(slots)[:, None]
    )
    assert part.measure(0) == part.boost == 0


@given(st.integers(200, 10**9), st.integers(1, 20))
def test_held_out_rows_are_spread_evenly_over_any_run_or_stride_of_rows(start, stride):
    part = Memorisation(0.05)
    held = ~part.is_trained(part.slots(start + stride * torch.arange(1000)))
    assert 40 <= held.sum() <= 60


def test_small_datasets_spare_no_row_and_large_ones_a_thousand():
    part = Memorisation(0.05, 10**6)
    held = ~part.is_trained(part.slots(torch.arange(10**6)))
    assert 900 < held.sum() <= 1000 and Memorisation(0.5).is_trained(part.slots(torch.arange(200))).all()


@pytest.mark.parametrize("x", [normal(4000, 7), torch.eye(4000)[:1000, :1000], torch.arange(12_000).view(-1, 3)])
def test_fingerprints_tell_rows_apart_whatever_the_order_and_padding(x):
    keys, part = fingerprints(x, x), Memorisation(0.05)
    assert torch.equal(fingerprints({"x": F.pad(x, (0, 2)).flip(0), "option": 3}, x).flip(0), keys)
    assert len(keys.unique()) > 0.99 * len(x)
    assert 0.03 < 1 - part.is_trained(part.slots(keys)).double().mean() < 0.07
    assert part.is_trained(part.slots(fingerprints(torch.cat([x, x]), torch.cat([x, x])))).all()


def test_the_gate_takes_the_larger_reason_and_never_closes():
    gate, one = Gate(0.15, 0.05), torch.tensor(1.0)
    gate.update(0 * one, -one)
    assert gate.value == 0
    gate.update(0.15 * one, 0.1 * one)
    assert [gate.memorising, gate.value] == pytest.approx([1 - math.exp(-1), 1 - math.exp(-2)])
    gate.update(0.03 * one, 0 * one)
    assert [gate.memorising, gate.value] == pytest.approx([1 - math.exp(-1), 1 - math.exp(-2)])
    gate.update(0.45 * one, None)
    assert gate.value == pytest.approx(1 - math.exp(-3))


@pytest.mark.parametrize(("labels_follow", "gain"), [("model", 1.0), ("model", 0.01), ("model", -1.0), ("pool", 1.0)])
@pytest.mark.parametrize("scale", [0.5, 0.005])
def test_labels_lose_weight_only_if_they_resist_evidence_that_true_classes_favour(labels_follow, gain, scale):
    alone, part, held_out = normal(900, 3), LabelBias(scale, 1.0), torch.arange(900) % 3 > 0
    pooled = alone + normal(900, 3, seed=1)
    likelihood = T3.T[draw(T3[draw({"model": alone, "pool": pooled}[labels_follow].softmax(1))], 1)]
    part.update(torch.tensor(gain))
    part.observe(alone, pooled, likelihood.log(), held_out)
    part.update(torch.tensor(9.0))
    before, after = ((scores.softmax(1) * likelihood).sum(1)[held_out].numpy() for scores in (alone, pooled))
    losses = np.log(before / after)
    bias = max(min((losses.sum() - np.linalg.norm(losses)) / 600, gain), 0)
    assert part.label_weight.item() == pytest.approx(max(1 - bias / scale, 0), rel=1e-5)
    assert (part.label_weight < 1) == (labels_follow == "model" and gain > 0)


def test_the_echo_is_the_covariance_of_predictions_and_labels_within_a_class():
    rng = np.random.default_rng(0)
    true = rng.integers(3, size=3000)
    given = lt.UniformNoiser(0.3, 0).corrupt(true)
    eye, blur = np.eye(3), rng.dirichlet(np.ones(3), 3000)

    def measured(probs, significance):
        return echo(*map(torch.tensor, (probs, eye[true], eye[given])), significance).item()

    learned = (eye[given] + blur) / 2
    within = [np.cov(learned[true == c].T, eye[given][true == c].T, ddof=0)[:3, 3:].trace() for c in range(3)]
    assert measured(learned, 0) == pytest.approx(np.average(within, weights=np.bincount(true)))
    assert measured((eye[true] + blur) / 2, 2) < 0 < 0.2 < measured(learned, 2) < measured(learned, 0)
