import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import T3, assert_same, blobs, snapshot
from torch import nn

import labelnoise_toolkit as lt
from labelnoise_toolkit.noise.distillation import distillation_loss

X, Y = (a.numpy() for a in blobs(120, spread=3))
PROBS = 0.7 * np.random.default_rng(0).dirichlet(np.ones(3), 120) + 0.3 * np.eye(3)[Y]
NAMES = np.array(["10", "2", "cat"])
NOISERS = {
    "uniform": lambda seed: (lt.UniformNoiser(0.3, seed), {}),
    "class": lambda seed: (lt.ClassDependentNoiser(T3, seed), {}),
    "local": lambda seed: (lt.LocallyConcentratedNoiser(0.3, seed, clusters=4), {"features": X}),
    "probs": lambda seed: (lt.FeatureDependentNoiser(0.3, seed), {"probs": PROBS}),
}
HOLDERS = [
    Y.tolist(),
    tuple(NAMES[Y].tolist()),
    Y.astype(np.uint8),
    Y.astype(float),
    Y[:, None],
    NAMES[Y],
    NAMES[Y].astype(object),
    torch.tensor(Y, dtype=torch.int32),
    pd.Series(NAMES[Y], index=range(500, 620), name="label"),
    pd.Series(NAMES[Y], dtype="category"),
    pd.Series(Y, dtype="Int64"),
    pd.Categorical(NAMES[Y]),
    pd.Index(Y),
    pd.array(Y),
    pd.DataFrame({"label": NAMES[Y]}),
]


@pytest.mark.parametrize("name", NOISERS)
@pytest.mark.parametrize("labels", HOLDERS, ids=lambda held: type(held).__name__)
def test_any_holder_gives_the_same_noise_in_its_own_type(name, labels):
    noiser, data = NOISERS[name](1)
    expected, before = noiser.corrupt(Y, **data), np.array(np.asarray(labels))
    noisy = noiser.corrupt(labels, **data)
    assert type(noisy) is type(labels) and getattr(noisy, "dtype", None) == getattr(labels, "dtype", None)
    assert np.asarray(noisy).ravel().tolist() == noiser.classes_[expected].tolist()
    assert (np.asarray(labels) == before).all() and (noiser.flip_mask_ == (expected != Y)).all()
    if isinstance(labels, pd.Series):
        assert noisy.index.equals(labels.index) and noisy.name == labels.name


@pytest.mark.filterwarnings("ignore:The probabilities agree with the labels only by chance")
@given(st.integers(0, 100), st.integers(2, 300), st.integers(2, 9), st.integers(0, 99))
def test_exactly_the_floor_is_flipped(percent, rows, classes, seed):
    rng = np.random.default_rng(seed)
    labels, probs = np.arange(rows) % classes, rng.dirichlet(np.ones(classes), rows)
    for noiser in (lt.UniformNoiser(percent / 100, seed), lt.FeatureDependentNoiser(percent / 100, seed)):
        noisy = noiser.corrupt(labels, probs=probs)
        assert (noisy != labels).sum() == percent * rows // 100 and 0 <= noisy.min() <= noisy.max() < classes
        np.testing.assert_allclose(noiser.transition_.sum(1), 1)


@given(st.integers(2, 12), st.floats(0, 1), st.integers(0, 99))
def test_builders_give_valid_matrices_at_their_rate(classes, rate, seed):
    confusion = np.random.default_rng(seed).integers(3, size=(classes, classes))
    for matrix in (
        lt.uniform_matrix(classes, rate),
        lt.pair_flip_matrix(classes, rate),
        lt.confusion_based_matrix(confusion, rate),
    ):
        np.testing.assert_allclose(lt.check_transition(matrix), matrix, atol=1e-12)
        np.testing.assert_allclose(matrix.diagonal(), 1 - rate, atol=1e-12)
    mapped = lt.class_map_matrix(classes, rate, {1: 0})
    assert mapped[1, 0] == pytest.approx(rate) and mapped[0, 0] == 1


def test_realised_matrices_approach_the_asked_ones_in_every_part_of_the_data():
    labels = np.arange(90_000) % 3
    for noiser, matrix in (lt.ClassDependentNoiser(T3, 0), T3), (lt.UniformNoiser(0.4, 0), lt.uniform_matrix(3, 0.4)):
        noisy = noiser.corrupt(labels)
        counted = pd.crosstab(labels, noisy, normalize="index").to_numpy()
        np.testing.assert_allclose(noiser.transition_, counted)
        np.testing.assert_allclose(counted, matrix, atol=0.01)
        np.testing.assert_allclose(pd.crosstab(labels[:9000], noisy[:9000], normalize="index"), matrix, atol=0.03)


def test_the_most_ambiguous_rows_take_their_best_wrong_class():
    noisy = lt.FeatureDependentNoiser(0.25).corrupt(Y, probs=PROBS)
    wrong = [max((p, c) for c, p in enumerate(row) if c != y) for row, y in zip(PROBS, Y)]
    top = sorted(range(120), key=lambda i: -wrong[i][0] / PROBS[i, Y[i]])[:30]
    assert noisy.tolist() == [wrong[i][1] if i in top else Y[i] for i in range(120)]


def test_ties_favour_no_class_or_position_and_tiny_probabilities_still_rank():
    labels = np.zeros(3000, int)
    noisy = lt.FeatureDependentNoiser(0.5, 0).corrupt(labels, probs=np.eye(4)[labels])
    assert np.bincount(noisy)[1:].min() > 400 and 650 < (noisy[:1500] > 0).sum() < 850
    assert lt.FeatureDependentNoiser(0.5).corrupt([0, 0], probs=[[1, 1e-90, 0], [1, 1e-80, 1e-70]]) == [0, 2]


def test_distillation_loss_and_spread_match_their_formulas():
    rng = np.random.default_rng(0)
    student, teacher, y = rng.normal(size=(5, 3)), rng.normal(size=(5, 3)), np.arange(5) % 3

    def softmax(z):
        return np.exp(z) / np.exp(z).sum(1, keepdims=True)

    soft = -(softmax(teacher / 4) * np.log(softmax(student / 4))).sum(1).mean()
    expected = -0.1 * np.log(softmax(student)[range(5), y]).mean() + 0.9 * soft
    assert distillation_loss(*map(torch.tensor, (student, y, teacher)), 4, 0.1).item() == pytest.approx(expected)
    assert lt.feature_spread(X, Y) == pytest.approx(pd.DataFrame(X).groupby(Y).var(ddof=0).to_numpy().mean())


@pytest.mark.parametrize("own_model", [False, True])
def test_training_finds_boundary_rows_and_leaves_no_trace(own_model):
    x = np.random.default_rng(0).normal(size=(401, 2))
    y = (x[:, 0] > 0).astype(int)
    model = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
    before = snapshot(model), torch.get_rng_state(), np.random.get_state()[1:3], random.getstate()
    noiser = lt.FeatureDependentNoiser(0.2, 3, model=model if own_model else None, lr=0.01, batch_size=100)
    noisy = noiser.corrupt(y, features=pd.DataFrame(x))
    assert noiser.flip_mask_.sum() == 80 and np.abs(x[noiser.flip_mask_, 0]).mean() < 0.25
    assert noiser.spread_ > 0 and noiser.teacher_spread_ > 0
    assert (noiser.corrupt(y, features=x) == noisy).all()
    assert_same(before[0], model.state_dict())
    assert torch.equal(before[1], torch.get_rng_state()) and before[3] == random.getstate()
    np.testing.assert_equal(before[2], np.random.get_state()[1:3])


def test_local_noise_moves_whole_clusters_to_one_class():
    site = np.arange(400) % 8
    x = 100.0 * site[:, None] + np.random.default_rng(0).normal(size=(400, 2))
    noiser = lt.LocallyConcentratedNoiser(0.25, 0, clusters=2)
    noisy = noiser.corrupt(site % 4, features=x)
    assert noiser.flip_mask_.sum() == 100 and all(len(set(noisy[site == s])) == 1 for s in range(8))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: lt.UniformNoiser(40), "pass 0.4"),
        (lambda: lt.UniformNoiser("0.4"), "number"),
        (lambda: lt.UniformNoiser(0.4).corrupt([1, 1]), "one class"),
        (lambda: lt.UniformNoiser(0.4).corrupt([]), "empty"),
        (lambda: lt.UniformNoiser(0.4).corrupt(["a", np.nan, "b"]), "missing"),
        (lambda: lt.UniformNoiser(0.4).corrupt(pd.Series([1, None, 2], dtype="Int64")), "missing"),
        (lambda: lt.UniformNoiser(0.4, classes=["a", "b"]).corrupt(["a", "c"]), "'c' is not in classes"),
        (lambda: lt.ClassDependentNoiser(T3).corrupt([1, 2, 3]), "from 0"),
        (lambda: lt.FeatureDependentNoiser(0.4).corrupt(Y, probs=np.log(PROBS)), "softmax"),
        (lambda: lt.FeatureDependentNoiser(0.4).corrupt(Y), "features="),
        (lambda: lt.FeatureDependentNoiser(0.4).corrupt(Y, features=X * np.nan), "NaN"),
        (lambda: lt.FeatureDependentNoiser(0.4, model=nn.Linear(20, 5)).corrupt(Y, features=X), "one logit a class"),
        (lambda: lt.LocallyConcentratedNoiser(0.4).corrupt(Y, features=X[:5]), "120 rows"),
    ],
)
def test_bad_input_names_the_cause(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()


def test_array_tools_do_not_import_torch():
    names = "UniformNoiser, FeatureDependentNoiser, TransitionEstimator, rank_suspects"
    code = f"import sys; from labelnoise_toolkit import {names}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
