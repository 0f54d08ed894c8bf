import numpy as np
import pandas as pd
import pytest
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
    ("trusted", "message"), [(TRUE[:5], "one entry"), (TRUE, "Every row"), (TRUE == "ant", "mask")]
)
def test_bad_trusted_labels_are_refused(trusted, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lt.NoisyLabelClassifier().fit(X, GIVEN, trusted=trusted)
