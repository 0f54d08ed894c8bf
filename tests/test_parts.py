"""Each part of the default method against a float64 oracle."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq, minimize
from scipy.special import expit, log_softmax, logit, logsumexp
from support import T3, assert_same, blobs, mlp
from torch import nn
from torch.nn import functional as F

import labelnoise_toolkit as lt
from labelnoise_toolkit._rows import Storage
from labelnoise_toolkit.meta.features import FeatureReader
from labelnoise_toolkit.meta.teacher import Teacher
from labelnoise_toolkit.meta.values import Clock
from labelnoise_toolkit.relabel.anchors import read_rows
from labelnoise_toolkit.relabel.bias import LabelBias
from labelnoise_toolkit.relabel.gate import Gate, echo
from labelnoise_toolkit.relabel.gaussian_process import GaussianProcess, Prediction
from labelnoise_toolkit.relabel.memorisation import Memorisation, PairedMemorisation, fingerprints
from labelnoise_toolkit.relabel.memory import Centre, Recent, RowAverage, Window
from labelnoise_toolkit.relabel.noise import ClassNoise
from labelnoise_toolkit.relabel.pool import Calibration, Pool, fit_weights
from labelnoise_toolkit.relabel.schedule import Schedule


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def draw(probs, seed=0):
    return torch.multinomial(probs, 1, generator=torch.Generator().manual_seed(1000 + seed))[:, 0]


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


def test_hard_clean_labels_are_not_taken_for_noise():
    scores, noise = 4 * normal(20_000, 3), ClassNoise(0.35)
    noise.fit(scores, draw(scores.softmax(1)))
    assert noise.disagreement > 0.12 and noise.columns.diagonal().exp().min() > 0.98


@pytest.mark.parametrize("rate", [0, 0.3])
def test_a_weak_models_errors_are_not_taken_for_noise_but_noise_is(rate):
    scores, noise = 1.7 * normal(4000, 10), ClassNoise(0.35)
    labels = lt.UniformNoiser(rate, 0).corrupt(draw(scores.softmax(1)))
    noise.fit(scores, labels)
    found = 1 - noise.matrix(10).diagonal().mean()
    assert noise.disagreement > 0.45 and (found > rate if rate else found < noise.disagreement / 3)


def test_the_floor_is_how_often_a_label_names_a_ruled_out_class():
    scores, labels = 3 * normal(400, 6), torch.arange(400) % 6
    log_probs = log_softmax(scores.numpy(), 1)
    ruled_out = log_probs.argsort(0).argsort(0) < 100
    assert read_rows(scores, labels).floor == pytest.approx(4 * ruled_out[range(400), labels].mean())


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


def test_the_noise_model_recovers_t_from_anchors_and_gives_its_columns():
    true, noise = torch.arange(30_000) % 3, ClassNoise(0.5)
    labels, scores = draw(T3[true]), 4 * F.one_hot(true) + normal(30_000, 3)
    noise.fit(scores, labels.where(torch.arange(30_000) % 7 > 0, -100))
    likelihood = noise.log_likelihood(torch.tensor([0, 1, 2, -100]), scores[:4]).exp()
    torch.testing.assert_close(likelihood, torch.cat([T3.T, torch.ones(1, 3)]), rtol=0, atol=0.02)
    assert likelihood.min() > 0 and noise.disagreement == pytest.approx(1 - T3.diag().mean().item(), abs=0.01)


def test_many_classes_get_one_noise_rate_and_no_matrix():
    true, noise = torch.arange(2200) % 1100, ClassNoise(0.5)
    labels, scores = lt.UniformNoiser(0.3, 0).corrupt(true), 9 * F.one_hot(true) + normal(2200, 1100)
    columns = torch.tensor(lt.uniform_matrix(1100, 0.3)).T
    noise.fit(scores, labels)
    torch.testing.assert_close(noise.log_likelihood(labels, scores).softmax(1), columns[labels], rtol=0, atol=0.03)
    from_trusted = noise.fit_with_trusted(scores, true, true, labels, len(true))
    torch.testing.assert_close(from_trusted.softmax(1), columns[labels], rtol=0, atol=1e-3)
    assert max(value.numel() for value in noise.state_dict().values()) == 1100


def test_skewed_trusted_rows_give_t_and_the_training_rows_own_class_shares():
    shares, noise = torch.tensor([0.2, 0.5, 0.3], dtype=torch.float64), ClassNoise(0.5)
    labels, true = draw(T3[draw(shares.expand(30_000, 3))], 1), draw(torch.tensor([0.5, 0.3, 0.2]).expand(9000, 3))
    first_given = draw(T3[true], 2)
    held_out = noise.fit_with_trusted(normal(30_000, 3), labels, true, first_given, len(true))
    torch.testing.assert_close(held_out.exp(), T3.T[first_given], rtol=0, atol=0.04)
    torch.testing.assert_close(noise.class_shares, shares, rtol=0, atol=0.05)


@pytest.mark.parametrize("widths", [(5, 20, 4), (4,)])
def test_the_gaussian_process_and_its_left_out_predictions(widths):
    features = [normal(14, width, seed=width) for width in widths]
    true, labels = (F.one_hot(torch.arange(14) % count, 3).double() for count in (3, 2))
    layers = [F.normalize(layer) if layer.shape[1] >= 16 else layer for layer in features]
    layers = [(x - x[:12].mean(0)) / (x[:12] - x[:12].mean(0)).square().sum(1).mean().sqrt() for x in layers]
    near, early = (-torch.cdist(layers[-1], layers[-1]).square() / 2).exp(), layers[:-1] or layers
    terms = near + 1.5 * sum(x @ x.T for x in early) / len(early), 0.7 * near * (labels @ labels.T)

    def oracle(known, rows):
        system = sum(terms)[known][:, known] + 0.5 * torch.eye(len(known))
        return Prediction(*(5 * k[rows][:, known] @ torch.linalg.solve(system, true[known] - 1 / 3) for k in terms))

    process = GaussianProcess(lt.RelabelConfig(kernel_noise=0.5, linear_kernel=1.5, local_kernel=0.7))
    left_out = process.fit([layer[:12] for layer in features], true[:12], labels[:12])
    new = process.predict([layer[12:] for layer in features], labels[12:])
    torch.testing.assert_close(new, oracle(list(range(12)), [12, 13]))
    for row in range(12):
        expected = oracle([other for other in range(12) if other != row], [row])
        torch.testing.assert_close([term[[row]] for term in left_out], list(expected))


@pytest.mark.parametrize("noisy", [False, True])
def test_the_pools_weights_are_the_optimum(noisy):
    sources, prior = [normal(500, 3, seed=seed) for seed in range(3)], np.array([1.0, 0, 1])
    true = draw((2 * sources[0] + 0.5 * sources[1]).softmax(1))
    likelihood = (T3.T[draw(T3[true], 1)] if noisy else F.one_hot(true).double()).log()

    def cost(weights):
        log_probs = log_softmax(np.stack(sources, 2) @ weights, 1)
        return -logsumexp(log_probs + likelihood.numpy(), 1).sum() + 1.5 * np.square(weights - prior).sum()

    found = fit_weights(sources, likelihood, torch.tensor(prior)).numpy()
    assert cost(found) < minimize(cost, prior).fun + 0.5 < cost(prior) - 20  # half a nat is one standard error


@pytest.mark.parametrize("useful", [False, True])
def test_trusted_rows_gain_only_if_they_know_more_than_the_model_whatever_their_class_shares(useful):
    model, extra, pool = normal(2000, 3), normal(2000, 3, seed=1), Pool()
    true = F.one_hot(draw((model + 2 * useful * extra + torch.tensor([1, 0, 0])).softmax(1))).double()
    rows = Calibration(true, model, Prediction(extra, 0 * extra), None)
    gain, *_ = pool.fit_to_trusted(rows, torch.full((3,), 1 / 3).double(), 1.0)
    assert gain > 0.2 if useful else gain < 0.005
    assert pool.named_weights.shared == pytest.approx(2 * useful, abs=0.4)


@pytest.mark.parametrize("right", [0, 1])
def test_the_class_shares_that_made_the_scores_are_told_from_the_other_guess(right):
    guesses = torch.tensor([[1 / 3] * 3, [0.7, 0.2, 0.1]], dtype=torch.float64)
    true, behind = (F.one_hot(draw(shares.expand(900, 3))).double() for shares in (guesses[1], guesses[right]))
    rows = Calibration(true, 2 * (2 * true + normal(900, 3)), None, None)
    found = Pool().likelier_shares(2 * (2 * behind + normal(900, 3, seed=1)), rows, *guesses, 0.05)
    assert torch.equal(found, guesses[right])


def test_balancing_gives_the_wanted_class_shares():
    model, pool, shares = normal(5000, 3) + torch.tensor([3, 0, 0]), Pool(), torch.tensor([0.2, 0.3, 0.5]).double()
    pool.balance(model, shares)
    torch.testing.assert_close(pool.logits(model, None, 0 * model).softmax(1).mean(0), shares, rtol=0, atol=1e-3)


@pytest.mark.parametrize("shift", [0, -4])
def test_without_trusted_rows_only_a_dying_class_is_lifted(shift):
    model, pool = normal(5000, 3) + torch.tensor([shift, 0, 0]), Pool()
    pool.keep_alive(model, torch.tensor([0.2, 0.6, 0.2]).double())
    wanted = model.softmax(1).mean(0).maximum(torch.tensor([0.1, 0.3, 0.1]))
    found = pool.logits(model, None, 0 * model).softmax(1).mean(0)
    torch.testing.assert_close(found, wanted / wanted.sum(), rtol=0, atol=1e-3)


def test_a_rows_average_weighs_each_visit_by_its_span_of_steps_cubed():
    table, visits, steps = RowAverage(Storage(5), 0.25), normal(3, 2, 4), torch.tensor([0, 10, 25, 30]).double()
    for scores, step in zip(visits, steps[1:]):
        found = table.observe(torch.tensor([3, 3]), scores, int(step) - 1)  # a repeated row counts as its mean
    torch.testing.assert_close(found[0], (steps**3).diff() / 30**3 @ visits.mean(1))
    assert not table.values[[0, 1, 2, 4]].any()


def test_the_teacher_is_the_same_average_of_the_weights_and_runs_on_it():
    model = mlp().insert(1, nn.BatchNorm1d(32)).double()
    model[0].requires_grad_(False)
    teacher, x, states, steps = Teacher(FeatureReader(model, None)), blobs(9)[0].double(), [], [0, 1, 5, 20]
    for step in steps[1:]:
        model(x * step), nn.init.normal_(model[-1].weight)
        states.append(copy.deepcopy(model.state_dict()))
        teacher.follow(step - 1, 0.25)
    twin, shares = copy.deepcopy(model).eval(), np.diff(np.array(steps) ** 3) / 20**3
    twin.load_state_dict({key: sum(share * state[key] for share, state in zip(shares, states)) for key in states[0]})
    torch.testing.assert_close(teacher.read(x).logits, twin(x))
    assert "0.weight" not in teacher.weights
    assert_same(states[-1], model.state_dict())


def test_centring_removes_a_sudden_swing_and_keeps_a_lasting_bias():
    centre, scores, swing = Centre(0.25), normal(2560, 3) + torch.tensor([0, -5, 0]), torch.tensor([2.0, 0, 0])
    even, sorted_by_class = torch.full_like(scores, 1 / 3), torch.eye(3).double()[[0] * 2560]
    torch.testing.assert_close(centre.observe(scores, even, len(scores), 0), scores)
    torch.testing.assert_close(
        copy.deepcopy(centre).observe(scores + swing, sorted_by_class, len(scores), 999), scores + swing
    )
    recent, lagged = 1 - math.exp(-10), 1 - (999 / 1000) ** 3
    torch.testing.assert_close(
        centre.observe(scores + swing, even, len(scores), 999), scores + (1 - recent + lagged) * swing.double()
    )


@given(st.lists(st.integers(1, 6000), min_size=1, max_size=5))
def test_the_window_holds_aligned_rows_of_the_latest_batch(sizes):
    window, start = Window(), 0
    for size in sizes:
        rows, start = torch.arange(start, start + size), start + size
        window.add(Recent(rows[:, None].double(), rows, rows % 2 == 0))
    model, labels, trained = window.read()
    assert torch.equal(model[:, 0].long(), labels) and torch.equal(trained, labels % 2 == 0)
    assert len(labels.unique()) == len(labels) <= 4096 and (labels >= start - size).sum() >= min(size, 2048)


def test_refits_grow_apart_up_to_a_period_and_one_ends_the_warm_up():
    schedule = Schedule(6400, 512)
    due = [step + 1 for step in range(400) if schedule.is_refit_due(64, Clock(step, 99))]
    assert due == [1, 4, 16, 64, 100, 228, 356]
    assert sum(schedule.is_teacher_due(Clock(step, 99)) for step in range(399)) == pytest.approx(100, abs=1)


@pytest.mark.parametrize("change", [{"lag": 0}, {"lag": 2}, {"held_out_share": 0.9}, {"trusted_weight": -1}])
def test_bad_settings_are_refused_by_name(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        lt.RelabelConfig(**change)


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


def test_held_out_rows_keep_the_models_weight_from_following_its_own_targets():
    scores, held_out = 2 * normal(4096, 3), torch.arange(4096) % 8 == 0
    drawn = torch.multinomial(scores.softmax(1), 1, generator=torch.Generator().manual_seed(0))[:, 0]
    likelihood, pool = torch.eye(3)[drawn.where(held_out, scores.argmax(1))].clamp(min=1e-6).log().to(scores), Pool()
    for _ in range(3):
        pool.fit_to_given(scores, likelihood, held_out)
    assert pool.weights[0].item() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("rate", "fitted"), [(1e-4, 0.7), (0.15, 0.7), (0.4, 0.7), (0.4, 3.0)])
def test_the_models_weight_has_a_floor_that_grows_with_the_noise(rate, fitted):
    scores, pool, T = 3 * normal(2000, 4), Pool(), lt.uniform_matrix(4, rate)
    labels = lt.UniformNoiser(rate, 0).corrupt(draw(scores.softmax(1)))
    labelled = torch.arange(2000) % 4 > 0
    given, likelihood = (
        rows * labelled[:, None] for rows in (F.one_hot(labels).double(), torch.tensor(T.T)[labels].log())
    )
    pool.weights[0] = fitted
    pool.sharpen(scores, likelihood, given, 1.5, 0.2)
    joint = np.exp(fitted * scores.numpy()) * T.T[labels]
    wrong = 1 - (joint[np.arange(2000), labels] / joint.sum(1))[labelled].mean()
    assert pool.weights[0].item() == pytest.approx(max(fitted, 1.5 * min(wrong / 0.2, 1)))
    assert (pool.weights[0].item() > fitted + 0.1) == (rate > 0.1 and fitted < 1.5)
