"""Rows and classes that are named, reordered, renumbered or unlabelled, in the array tools."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
import torch
from hypothesis import given
from hypothesis import strategies as st

import labelnoise_toolkit as lt
from labelnoise_toolkit._agreement import renumbered
from labelnoise_toolkit._alignment import read_trusted

pytestmark = pytest.mark.filterwarnings("error")

NAMES = np.array(["zero", "one", "two", "three", "four"])
RNG = np.random.default_rng(0)
TRUE = RNG.integers(5, size=900)
X = 3 * np.eye(5)[TRUE] + RNG.normal(size=(900, 5))
T = lt.class_map_matrix(5, 0.3, {0: 1, 1: 2, 3: 0})
GIVEN = lt.ClassDependentNoiser(T, 0).corrupt(TRUE)
PROBS = scipy.special.softmax(3 * X, 1) @ T
SHUFFLE = RNG.permutation(900)


def by_name(probs, labels, **options):
    """What each tool that reads probabilities makes of them, in a form that no order of classes affects."""
    table = lt.rank_suspects(probs, labels, **options)
    estimator = lt.TransitionEstimator("diaz_steele").fit(probs, labels, **options)
    order = np.argsort(estimator.classes_)
    noisy = lt.FeatureDependentNoiser(0.2, 0, **options).corrupt(labels, probs=probs)
    suggested = table.suggested[np.argsort(table.index)].tolist()
    return suggested, estimator.transition_[np.ix_(order, order)].round(9).tolist(), list(noisy)


@pytest.mark.parametrize(
    ("probs", "labels"),
    [
        (pd.DataFrame(PROBS, columns=NAMES), NAMES[GIVEN]),
        (pd.DataFrame(PROBS, columns=[f"P({name.title()})" for name in NAMES]), NAMES[GIVEN]),
        (PROBS, pd.Categorical(NAMES[GIVEN], NAMES)),
        (PROBS[:, np.argsort(NAMES)], pd.Categorical(NAMES[GIVEN], NAMES)),
        (pd.DataFrame(PROBS, columns=NAMES).iloc[SHUFFLE], pd.Series(NAMES[GIVEN])),
    ],
    ids=["columns", "decorated columns", "categories", "categories and sorted columns", "index"],
)
def test_names_decide_which_probability_belongs_to_which_label(probs, labels):
    assert by_name(probs, labels) == by_name(PROBS, NAMES[GIVEN], classes=NAMES)


def test_numbered_columns_may_come_in_any_order():
    assert by_name(pd.DataFrame(PROBS).iloc[:, ::-1], GIVEN) == by_name(PROBS, GIVEN)


def test_names_that_cannot_be_matched_are_refused():
    with pytest.raises(ValueError, match=r"not \['four'\]"):
        lt.rank_suspects(pd.DataFrame(PROBS, columns=[*NAMES[:4], "vier"]), NAMES[GIVEN])
    with pytest.raises(ValueError, match="same rows"):
        lt.rank_suspects(pd.DataFrame(PROBS, index=range(1, 901)), pd.Series(GIVEN, index=range(2, 902)))


def test_a_named_matrix_is_read_by_its_names():
    frame = pd.DataFrame(T, index=NAMES, columns=NAMES)
    assert lt.ClassDependentNoiser(frame.iloc[:, ::-1], 0).corrupt(NAMES[TRUE]).tolist() == NAMES[GIVEN].tolist()
    assert lt.transition_error(frame, frame.iloc[::-1]) == 0


@pytest.mark.parametrize("tool", [lt.rank_suspects, lt.TransitionEstimator().fit])
@pytest.mark.parametrize(
    ("probs", "message"),
    [(PROBS[SHUFFLE], "only by chance"), (PROBS[:, [0, 1, 2, 4, 3]], "3 with 4, 4 with 3")],
    ids=["rows", "columns"],
)
def test_probabilities_of_other_rows_or_classes_are_reported(tool, probs, message):
    with pytest.warns(lt.TransitionWarning) as seen:
        tool(probs, GIVEN)
    assert message in str(seen[0].message)


@pytest.mark.parametrize("evidence", ["labels", "probs"])
def test_trusted_rows_that_lack_a_class_are_reported_by_name(evidence):
    rows = np.flatnonzero(TRUE != 2)[:80]
    seen = (GIVEN if evidence == "labels" else PROBS)[rows]
    assert not renumbered(TRUE[rows], seen, NAMES)
    (message,) = renumbered(TRUE[rows] - (TRUE[rows] > 2), seen, NAMES)
    assert "'two' looks like 'three', 'three' looks like 'four'." in message


@given(st.integers(1, 400), st.integers(2, 12), st.sampled_from([lt.pair_flip_matrix, lt.uniform_matrix]))
def test_heavy_noise_is_not_taken_for_another_numbering(rows, classes, build):
    true = np.random.default_rng(rows).integers(classes, size=rows)
    noisy = lt.ClassDependentNoiser(build(classes, 0.65), rows).corrupt(true)
    assert not renumbered(true, noisy, np.arange(classes))


def test_the_estimator_reports_renumbered_trusted_rows():
    rows = np.flatnonzero((TRUE != 2) & (GIVEN != 2))[:200]
    true, first = (labels[rows] - (labels[rows] > 2) for labels in (TRUE, GIVEN))
    for pair, message in ((true, GIVEN[rows]), "2 looks like 3"), ((true, first), "last class, 4"):
        with pytest.warns(lt.TransitionWarning) as seen:
            lt.TransitionEstimator().fit(PROBS, GIVEN, trusted=pair)
        assert message in str(seen[0].message)


@pytest.mark.parametrize(
    "trusted",
    [
        pd.Series(TRUE[:40]),
        pd.Series(TRUE[:40]).reindex(range(900)),
        pd.Series(TRUE[:40], dtype="Int64").reindex(range(900)),
        np.where(SHUFFLE < 40, TRUE[SHUFFLE], -100),
        [torch.tensor(TRUE[row]) if row < 40 else None for row in SHUFFLE],
        {place: TRUE[row] for place, row in enumerate(SHUFFLE) if row < 40},
    ],
    ids=["short column", "floats", "nullable", "-100", "tensors", "mapping"],
)
def test_verified_labels_stay_with_their_rows(trusted):
    rows, true = read_trusted(trusted, pd.Series(GIVEN).iloc[SHUFFLE])
    assert rows.tolist() == np.flatnonzero(SHUFFLE < 40).tolist() and true.tolist() == TRUE[SHUFFLE[rows]].tolist()


@pytest.mark.parametrize("names", [np.arange(5), np.arange(5) - 1, np.sort(NAMES).astype(object)], ids=str)
def test_unlabelled_rows_change_nothing_and_minus_one_is_a_class(names):
    kept = SHUFFLE >= 200
    labels = np.where(kept, names[GIVEN], -100)
    for noiser, data in [
        (lt.UniformNoiser(0.3, 0), {}),
        (lt.ClassDependentNoiser(T, 0), {}),
        (lt.LocallyConcentratedNoiser(0.3, 0, clusters=2), {"features": X}),
        (lt.FeatureDependentNoiser(0.3, 0), {"probs": PROBS}),
    ]:
        expected = noiser.corrupt(labels[kept], **{key: value[kept] for key, value in data.items()})
        noisy = noiser.corrupt(labels, **data)
        assert (noisy[kept] == expected).all() and (noisy[~kept] == -100).all()
        assert (noiser.flip_mask_ == (noisy != labels)).all() and noiser.classes_.tolist() == names.tolist()
    whole, part = (lt.TransitionEstimator().fit(PROBS[rows], labels[rows], X[rows]) for rows in (slice(None), kept))
    np.testing.assert_array_equal(whole.transition_, part.transition_)
    assert whole.anchors_[0].tolist() == np.flatnonzero(kept)[part.anchors_[0]].tolist()
    assert sorted(lt.rank_suspects(PROBS, labels).index) == np.flatnonzero(kept).tolist()
    assert lt.feature_spread(X, labels) == lt.feature_spread(X[kept], labels[kept])


@pytest.mark.parametrize("hold", [np.asarray, torch.tensor, pd.Series])
def test_a_class_that_the_labels_type_cannot_hold_is_refused(hold):
    with pytest.raises(ValueError, match="int8 cannot hold"):
        lt.UniformNoiser(0.5, 0, classes=[0, 1, 300]).corrupt(hold(np.array([0, 1] * 4, np.int8)))


def test_narrow_labels_give_the_same_results_as_wide_ones():
    labels = np.arange(4000) % 100
    probs = (0.5 * np.eye(100) + 0.005)[np.where(np.arange(4000) < 400, (labels + 1) % 100, labels)]
    narrow, wide = (
        lt.TransitionEstimator().fit(probs, held, trusted=(held, held)).transition_
        for held in (labels.astype(np.int8), labels)
    )
    np.testing.assert_array_equal(narrow, wide)


def test_too_many_classes_are_refused_before_the_data_is_read():
    with pytest.raises(ValueError, match="up to 5,000 classes"):
        lt.TransitionEstimator().fit(np.broadcast_to(np.nan, (10**6, 20_000)), None)


def test_sparse_features_are_never_made_dense():
    columns = 1000 * TRUE[:, None] + RNG.integers(8, size=(900, 6))
    words = scipy.sparse.csr_array((np.ones(5400), columns.ravel(), np.arange(0, 5401, 6)), shape=(900, 2**30))
    assert set(TRUE[lt.rows_to_verify(words, 10, random_state=0)]) == {0, 1, 2, 3, 4}
    assert lt.transition_error(lt.TransitionEstimator().fit(PROBS, GIVEN, words).transition_, T) < 0.1


def test_several_labels_a_row_are_refused_as_such():
    for labels, message in ([[0], [0, 1], [2]], "Multi-label"), ([[0, 1, 1], [2, 2, 2], [0, 0, 1]], "votes"):
        with pytest.raises(ValueError, match=message):
            lt.rank_suspects(np.full((3, 4), 0.25), labels)
