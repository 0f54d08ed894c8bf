import numpy as np
import pandas as pd
import pytest
import scipy.sparse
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


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_own_checks():
    check_estimator(lt.NoisyLabelClassifier((16,)))


def test_frames_and_names_give_predictions_a_matrix_and_suspects():
    model = lt.NoisyLabelClassifier((64, 32), random_state=0).fit(X, GIVEN)
    assert model.score(X, TRUE) > 0.96 and lt.transition_error(model.transition_, T) < 0.1
    assert (GIVEN != TRUE)[model.suspects_[:500].index].mean() > 0.97


def test_trusted_rows_pass_through_a_pipeline_and_a_search():
    misleading = lt.ClassDependentNoiser(lt.pair_flip_matrix(3, 0.7), 0).corrupt(TRUE)
    pipeline = make_pipeline(StandardScaler(), lt.NoisyLabelClassifier((32,), random_state=0))
    search = GridSearchCV(pipeline, {"noisylabelclassifier__lr": [2e-3, 5e-3]}, cv=2, error_score="raise")
    search.fit(X, misleading, noisylabelclassifier__trusted=TRUE.where(TRUE.index % 20 == 0))
    assert search.score(X, TRUE) > 0.93


@pytest.mark.parametrize(
    ("trusted", "message"), [(list(TRUE[:5]), "one entry"), (TRUE, "Every row"), (TRUE == "ant", "mask")]
)
def test_bad_trusted_labels_are_refused(trusted, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lt.NoisyLabelClassifier().fit(X, GIVEN, trusted=trusted)


def small(**options):
    return lt.NoisyLabelClassifier((16,), random_state=0, **options)


def test_columns_of_mixed_scale_all_count():
    rng = np.random.default_rng(0)
    table = np.c_[rng.normal(5e4, 2e4, (2000, 3)), 1e-3 * rng.random(2000), rng.integers(2, size=2000)]
    y = 1e3 * table[:, 3] + table[:, 4] / 2 > 0.75
    assert small(lr=0.01).fit(table[:1000], y[:1000]).score(table[1000:], y[1000:]) > 0.97


def test_a_sparse_matrix_too_wide_to_be_made_dense_is_learned():
    columns = 1000 * CODES.numpy()[:600, None] + np.random.default_rng(0).integers(30, size=(600, 6))
    words = scipy.sparse.csr_array((np.ones(3600), columns.ravel(), np.arange(0, 3601, 6)), shape=(600, 2**30))
    assert small().fit(words[:500], TRUE[:500]).score(words[500:], TRUE[500:600]) > 0.9


@pytest.mark.parametrize("names", [np.array([-1, 0, 1]), NAMES.astype(object)], ids=["numbers", "names"])
def test_minus_100_is_no_label_and_minus_one_is_a_class(names):
    y = np.where(np.arange(600) < 200, -100, names[CODES[:600]])
    model = small().fit(X[:600], y)
    assert model.classes_.tolist() == names.tolist() and model.score(X, names[CODES]) > 0.95
    assert sorted(model.suspects_.index) == list(range(200, 600))


def test_trusted_labels_follow_the_pandas_index():
    table = X[:300].assign(y=GIVEN).sample(frac=1, random_state=0)
    model = small().fit(table.drop(columns="y"), table.y, trusted=TRUE[:300].where(TRUE.index[:300] < 60))
    assert (model.soft_labels_ == np.eye(3)[CODES[table.index.to_numpy(copy=True)]])[table.index < 60].all()


def test_trusted_labels_under_another_numbering_are_reported():
    trusted = [int(code == 2) if row < 90 and code != 1 else None for row, code in enumerate(CODES[:300].tolist())]
    with pytest.warns(lt.TransitionWarning, match="1 looks like 2"):
        small().fit(X[:300], CODES[:300], trusted=trusted)
