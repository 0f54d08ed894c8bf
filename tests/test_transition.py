import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given as for_all
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from support import T3, blobs, mlp
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_toolkit as lt

RULES = ["anchors", "percentile", "diaz_steele"]
T = np.array([[0.7, 0.2, 0.1], [0.0, 0.7, 0.3], [0.05, 0.15, 0.8]])


def problem(rows=6000, shares=None, matrix=T):
    x, true = (a.numpy() for a in blobs(rows, spread=2, shares=shares))
    given = lt.ClassDependentNoiser(matrix, 0).corrupt(true)
    return cross_val_predict(LogisticRegression(), x, given, method="predict_proba"), given, x, true


def test_published_rules_match_their_definitions():
    probs, given, *_ = problem(500)
    before = probs.copy()
    rows = [max((p, i) for i, p in enumerate(c) if p < sorted(c)[int(np.ceil(0.97 * 499))])[1] for c in probs.T]
    found = lt.TransitionEstimator("percentile").fit(probs, given)
    assert np.concatenate(found.anchors_).tolist() == rows
    np.testing.assert_allclose(found.transition_, probs[rows])
    means = pd.DataFrame(probs).groupby(probs.argmax(1)).mean()
    np.testing.assert_allclose(lt.TransitionEstimator("diaz_steele").fit(probs, given).transition_, means)
    assert (probs == before).all()


def test_the_error_measure_gives_diaz_and_steeles_figure():
    estimate = [[0.545, 0.224, 0.229], [0.231, 0.488, 0.280], [0.285, 0.213, 0.501]]
    truth = [[0.5, 0.2, 0.3], [0.3, 0.5, 0.2], [0.2, 0.3, 0.5]]
    assert lt.transition_error(estimate, truth) == pytest.approx(0.158, abs=0.003)


@pytest.mark.parametrize("with_features", [False, True])
def test_the_default_beats_one_anchor(with_features):
    probs, given, x, _ = problem()
    found = lt.TransitionEstimator().fit(probs, given, x if with_features else None)
    single = lt.TransitionEstimator("percentile").fit(probs, given)
    assert not found.warnings_
    assert lt.transition_error(found.transition_, T) < min(0.06, lt.transition_error(single.transition_, T) / 2)


def test_a_rare_class_is_estimated():
    matrix = np.array([[0.8, 0.19, 0.01], [0.19, 0.8, 0.01], [0.15, 0.15, 0.7]])
    probs, _, x, true = problem(10_000, torch.tensor([0.49, 0.49, 0.02]), matrix)
    draws = (lt.ClassDependentNoiser(matrix, seed).corrupt(true) for seed in range(8))  # 200 rows make one draw erratic
    errors = [lt.transition_error(lt.TransitionEstimator().fit(probs, given, x).transition_, matrix) for given in draws]
    assert np.mean(errors) < 0.1


def test_a_missing_class_keeps_its_label_and_is_reported():
    probs, given, x, _ = problem()
    with pytest.warns(lt.TransitionWarning, match=r"classes \[3\]"):
        found = lt.TransitionEstimator().fit(np.pad(probs, ((0, 0), (0, 1))), given, x).transition_
    assert found[3].tolist() == [0, 0, 0, 1] and lt.transition_error(found[:3, :3], T) < 0.06


@pytest.mark.filterwarnings("ignore::labelnoise_toolkit.TransitionWarning")
def test_trusted_rows_reveal_a_class_whose_commonest_label_is_wrong():
    matrix = np.array([[0.9, 0.1, 0.0], [0.7, 0.3, 0.0], [0.1, 0.1, 0.8]])
    probs, given, _, true = problem(matrix=matrix)
    alone = lt.TransitionEstimator().fit(probs, given).transition_
    helped = lt.TransitionEstimator().fit(probs, given, trusted=(true[:300], given[:300])).transition_
    assert lt.transition_error(helped, matrix) < min(0.12, lt.transition_error(alone, matrix) / 2)


def test_memorised_and_uninformative_probabilities_are_reported():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=3000)
    with pytest.warns(lt.TransitionWarning, match="memorised"):
        lt.TransitionEstimator().fit(0.97 * np.eye(3)[labels] + 0.01, labels)
    with pytest.warns(lt.TransitionWarning, match="cannot be identified|only by chance") as seen:
        lt.TransitionEstimator().fit(rng.dirichlet(np.ones(3), 3000), labels)
    assert len(seen) == 2


@pytest.mark.filterwarnings("ignore::labelnoise_toolkit.TransitionWarning")
@for_all(st.sampled_from(RULES), st.integers(1, 700), st.integers(2, 6), st.sampled_from([0.01, 1]), st.booleans())
def test_any_probabilities_give_a_valid_matrix(rule, rows, classes, sharpness, with_features):
    rng = np.random.default_rng(rows)
    probs, labels = rng.dirichlet(np.full(classes, sharpness), rows), rng.integers(classes, size=rows)
    found = lt.TransitionEstimator(rule).fit(probs, labels, np.ones((rows, 2)) if with_features else None).transition_
    assert found.min() >= 0
    np.testing.assert_allclose(found.sum(1), 1)


def test_frames_tensors_and_names_give_the_same_estimate():
    probs, given, x, _ = problem(1000)
    expected, names = lt.TransitionEstimator().fit(probs, given, x).transition_, np.array(["z", "a", "m"])
    found = lt.TransitionEstimator().fit(pd.DataFrame(probs), pd.Series(names[given]), torch.tensor(x), classes=names)
    np.testing.assert_allclose(found.transition_, expected)


def test_bad_input_is_refused():
    probs, given, *_ = problem(300)
    for arguments, message in [
        ((np.log(probs), given), "softmax"),
        ((probs, given + 1), "from 0"),
        ((probs[:, :2] / probs[:, :2].sum(1, keepdims=True), given), "fold"),
        ((probs[:10], given), "300 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            lt.TransitionEstimator().fit(*arguments)
    with pytest.raises(ValueError, match="transposed"):
        lt.transition_error(T3, T3.T)


def test_predict_probs_keeps_order_and_modes():
    data, model = TensorDataset(*blobs(50)), mlp().append(torch.nn.Dropout())
    probs = lt.predict_probs(model, DataLoader(data, 8))
    assert model[-1].training
    np.testing.assert_allclose(probs, model.eval()(data.tensors[0]).softmax(1).detach(), rtol=1e-5)
    with pytest.raises(ValueError, match="shuffle=False"):
        lt.predict_probs(model, DataLoader(data, 8, shuffle=True))
