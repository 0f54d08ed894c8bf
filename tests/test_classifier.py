import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from sklearn.datasets import make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import blobs

import labelnoise_toolkit as lt

NAMES, T = np.array(["ant", "bee", "cat"]), lt.pair_flip_matrix(3, 0.3)
POINTS, CODES = blobs(3000)
X, TRUE = pd.DataFrame(POINTS.numpy()).add_prefix("x"), pd.Series(NAMES[CODES])
GIVEN = lt.ClassDependentNoiser(T, 0).corrupt(TRUE)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr("labelnoise_toolkit._members._LEAST_STEPS", 60)
    return lambda **options: lt.NoisyLabelClassifier((16,), random_state=0, **options)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_own_checks(monkeypatch):
    monkeypatch.setattr("labelnoise_toolkit._members._LEAST_STEPS", 10)
    random = {f"check_sample_weight_equivalence_on_{kind}_data": "the folds are random" for kind in ("dense", "sparse")}
    check_estimator(lt.NoisyLabelClassifier((16,)), expected_failed_checks=random)


def test_frames_and_names_give_predictions_a_matrix_and_suspects():
    model = lt.NoisyLabelClassifier((64, 32), random_state=0).fit(X, GIVEN)
    assert model.score(X, TRUE) > 0.96 and lt.transition_error(model.transition_, T) < 0.1
    assert (GIVEN != TRUE)[model.suspects_[:500].index].mean() > 0.97


def test_trusted_rows_pass_through_a_pipeline_and_a_search(small):
    misleading = lt.ClassDependentNoiser(lt.pair_flip_matrix(3, 0.7), 0).corrupt(TRUE)
    pipeline = make_pipeline(StandardScaler(), small())
    search = GridSearchCV(pipeline, {"noisylabelclassifier__lr": [5e-3]}, cv=2, error_score="raise")
    search.fit(X, misleading, noisylabelclassifier__trusted=TRUE.where(TRUE.index % 20 == 0))
    assert search.score(X, TRUE) > 0.93


@pytest.mark.parametrize(
    ("trusted", "message"), [(list(TRUE[:5]), "one entry"), (TRUE, "Every row"), (TRUE == "ant", "mask")]
)
def test_bad_trusted_labels_are_refused(trusted, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lt.NoisyLabelClassifier().fit(X, GIVEN, trusted=trusted)


def test_columns_of_mixed_scale_all_count(small):
    rng = np.random.default_rng(0)
    table = np.c_[rng.normal(5e4, 2e4, (2000, 3)), 1e-3 * rng.random(2000), rng.integers(2, size=2000)]
    y = 1e3 * table[:, 3] + table[:, 4] / 2 > 0.75
    assert small(lr=0.01).fit(table[:1000], y[:1000]).score(table[1000:], y[1000:]) > 0.97


def test_a_sparse_matrix_too_wide_to_be_made_dense_is_learned(small):
    columns = 1000 * CODES.numpy()[:600, None] + np.random.default_rng(0).integers(30, size=(600, 6))
    words = scipy.sparse.csr_array((np.ones(3600), columns.ravel(), np.arange(0, 3601, 6)), shape=(600, 2**30))
    assert small().fit(words[:500], TRUE[:500]).score(words[500:], TRUE[500:600]) > 0.9


@pytest.mark.parametrize("names", [np.array([-1, 0, 1]), NAMES.astype(object)], ids=["numbers", "names"])
def test_minus_100_is_no_label_and_minus_one_is_a_class(small, names):
    y = np.where(np.arange(600) < 200, -100, names[CODES[:600]])
    model = small().fit(X[:600], y)
    assert model.classes_.tolist() == names.tolist() and model.score(X, names[CODES]) > 0.95
    assert sorted(model.suspects_.index) == list(range(200, 600))


def test_trusted_labels_follow_the_pandas_index(small):
    table = X[:300].assign(y=GIVEN).sample(frac=1, random_state=0)
    model = small().fit(table.drop(columns="y"), table.y, trusted=TRUE[:300].where(TRUE.index[:300] < 60))
    assert (model.soft_labels_ == np.eye(3)[CODES[table.index.to_numpy(copy=True)]])[table.index < 60].all()


def test_trusted_labels_under_another_numbering_are_reported(small):
    trusted = [int(code == 2) if row < 90 and code != 1 else None for row, code in enumerate(CODES[:300].tolist())]
    with pytest.warns(lt.TransitionWarning, match="1 looks like 2"):
        small().fit(X[:300], CODES[:300], trusted=trusted)


def test_a_boundary_that_no_line_can_follow_is_learned():
    x, true = make_moons(1500, noise=0.1, random_state=0)
    noisy = lt.UniformNoiser(0.2, 0).corrupt(true)
    assert lt.NoisyLabelClassifier((32,), lr=0.03, random_state=0).fit(x, noisy).score(x, true) > 0.97


def test_wide_data_is_not_called_clean_and_matches_tuned_logistic_regression(small):
    rng, true = np.random.default_rng(0), CODES[:1600].numpy()
    topical = (rng.random((1600, 60)) < 0.2) * (np.arange(60) % 3 == true[:, None])
    words = scipy.sparse.csr_array(np.c_[topical, rng.random((1600, 2000)) < 0.01], dtype=float)
    noisy = lt.UniformNoiser(0.3, 0).corrupt(true[:800])
    model = small().fit(words[:800], noisy)
    rivals = (LogisticRegression(alpha=penalty).fit(words[:800], noisy) for penalty in (1, 10, 100))
    best = max(rival.score(words[800:], true[800:]) for rival in rivals)
    assert model.score(words[800:], true[800:]) > best - 0.01
    assert model.suspects_.summary().rate == pytest.approx(0.3, abs=0.06)


@pytest.mark.parametrize("rows", [30, 300])
def test_a_verified_label_is_kept_however_unlikely(small, rows):
    odd = next(name for name in NAMES if name != TRUE[0])
    model = small().fit(X[:rows], TRUE[:rows], trusted={0: odd, 1: TRUE[1]})
    assert model.classes_[model.soft_labels_[:2].argmax(1)].tolist() == [odd, TRUE[1]]
    assert list(model.suspects_[model.suspects_.verified]) == [(0, TRUE[0], odd, 1), (1, TRUE[1], TRUE[1], 0)]


@pytest.mark.filterwarnings("error")
def test_corrections_of_the_top_suspects_do_not_mislead_it(small):
    top = small().fit(X[:900], GIVEN[:900]).suspects_[:100].index
    model = small().fit(X[:900], GIVEN[:900], trusted=TRUE[top])
    assert model.score(X, TRUE) > 0.95 and model.suspects_.summary().rate == pytest.approx(0.3, abs=0.07)


def test_rows_of_weight_zero_are_left_out_of_training_but_still_judged(small):
    y = np.where(np.arange(400) < 300, CODES[:400], (CODES[:400] + 1) % 3)
    weighted = small().fit(X[:400], y, sample_weight=np.arange(400) < 300)
    np.testing.assert_allclose(weighted.predict_proba(X), small().fit(X[:300], y[:300]).predict_proba(X), atol=1e-9)
    assert (weighted.suspects_[:100].index >= 300).mean() > 0.95


def test_the_heavier_of_two_conflicting_sources_wins(small):
    heavy = np.arange(600) < 200
    y = np.where(heavy, CODES[:600], (CODES[:600] + 1) % 3)
    assert small().fit(X[:600], y, sample_weight=np.where(heavy, 30, 1)).score(X, CODES) > 0.9


def test_class_weights_multiply_the_odds_of_the_true_classes(small):
    x, y = (part.numpy() for part in blobs(600, spread=4, shares=torch.tensor([8.0, 1, 1])))
    plain, weighted, balanced = (small(class_weight=weights).fit(x, y) for weights in (None, {1: 5}, "balanced"))
    expected = plain.predict_proba(x) * [1, 5, 1]
    np.testing.assert_allclose(weighted.predict_proba(x), expected / expected.sum(1, keepdims=True))
    assert balanced_accuracy_score(y, balanced.predict(x)) > balanced_accuracy_score(y, plain.predict(x)) + 0.05


@pytest.mark.parametrize(
    ("settings", "weights"),
    [({"class_weight": {"Ant": 2}}, None), ({"class_weight": "even"}, None), ({}, -np.ones(3000))],
)
def test_bad_weights_are_refused(small, settings, weights):
    with pytest.raises(ValueError, match="_weight"):
        small(**settings).fit(X, GIVEN, sample_weight=weights)
