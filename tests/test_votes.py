"""Several annotators: the container, the noise model against a float64 oracle, and training."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import accuracy, assert_same, blobs, build, mlp, plain, train
from torch.utils.data import TensorDataset

import labelnoise_toolkit as lt
from labelnoise_toolkit.meta.given import majority_of
from labelnoise_toolkit.relabel.annotators import VoteNoise

X, TRUE = blobs(1600, 4, spread=2.0)


def crowd(rates, gaps=0.3):
    matrix = torch.stack([lt.UniformNoiser(rate, seed).corrupt(TRUE) for seed, rate in enumerate(rates)], 1)
    return matrix.masked_fill(torch.rand(matrix.shape, generator=torch.Generator().manual_seed(0)) < gaps, -100)


@given(arrays(int, (7, 4), elements=st.sampled_from([-100, 0, 1, 2])).filter(lambda matrix: (matrix >= 0).any()))
def test_a_matrix_a_long_table_and_a_batch_give_the_same_majority(matrix):
    counts = (matrix[:, :, None] == np.arange(3)).sum(1)
    expected = np.where(counts.any(1), counts.argmax(1), -100).tolist()
    table = pd.DataFrame(matrix, columns=list("dcba")).melt(ignore_index=False)[::-1]
    assert lt.Votes(matrix).majority.tolist() == majority_of(torch.tensor(matrix), 3).tolist() == expected
    assert lt.Votes.from_table(table.index, table["variable"], table["value"]).majority.tolist() == expected


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: lt.Votes([0, 1]), "rows by annotators"),
        (lambda: lt.Votes([[-100, -100]]), "no votes"),
        (lambda: lt.Votes([[0, -1]]), "from 0"),
        (lambda: lt.Votes([[0, np.nan]]), "missing"),
        (lambda: lt.Votes([["cat", "dog"]]), "class numbers"),
        (lambda: lt.Votes.from_table([0, 0], ["ann", "ann"], [1, 2]), "ann has two votes on row 0"),
        (lambda: lt.Votes.from_table([0, 1], ["ann"], [1, 2]), "differ in length"),
        (lambda: lt.SoftLabelBank(mlp(), None, lt.Votes([[0, 1]]), transition=np.eye(2)), "transition="),
        (
            lambda: lt.SoftLabelBank(mlp(), None, lt.Votes([[0, 0, 5]]))(mlp()(X[:1]), TRUE[:1] * 0, index=[0]),
            "class 5",
        ),
    ],
)
def test_bad_votes_are_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


def test_a_refit_is_a_step_of_dawid_and_skenes_em_with_the_model_as_the_prior():
    matrix, rows = crowd([0.1, 0.4, 0.6])[:200].numpy(), torch.arange(200)
    cast, eye = (matrix[:, :, None] == np.arange(4)).astype(float), np.eye(4)

    def likelihoods(beliefs):
        counts = np.einsum("ic,iaj->acj", beliefs, cast)
        right, votes = np.einsum("acc->a", counts), counts.sum((1, 2))
        skill = ((right + 5 * (right.sum() + 1) / (votes.sum() + 2)) / (votes + 5))[:, None, None]
        confusions = (counts.sum(0) + 1) * (1 - eye)
        counts += 5 * (skill * eye + (1 - skill) * confusions / confusions.sum(1, keepdims=True))
        return np.einsum("iaj,acj->ic", cast, np.log(counts / counts.sum(2, keepdims=True)))

    part, scores = VoteNoise(0.35, lt.Votes(matrix)), X[:200, :4].double()
    labels = part.labels_of(rows, part.majority)
    part.start(scores), part.fit(scores, labels)
    first = likelihoods(cast.sum(1) / cast.sum((1, 2)).clip(min=1)[:, None])
    beliefs = (scores + torch.tensor(first)).softmax(1) * (labels >= 0)[:, None]
    expected = torch.tensor(likelihoods(beliefs.numpy()))
    torch.testing.assert_close(part.log_likelihood(labels, scores), expected)
    consensus = (expected + (beliefs.sum(0) + 1).log()).softmax(1) * (labels >= 0)[:, None]
    torch.testing.assert_close(part.face_value(labels, scores), consensus)


def fit(matrix, robust, trusted=None, kind="bank"):
    model, votes = mlp(classes=4, hidden=64), lt.Votes(matrix)
    criterion = build(kind, model, trusted, votes, 0) if robust else plain
    target = matrix if robust else torch.tensor(votes.majority)
    train(model, criterion, X, target, 400, 64, torch.optim.AdamW(model.parameters(), 3e-3))
    return accuracy(model, *blobs(5000, 4, spread=2.0, seed=1)), criterion


def test_it_finds_the_good_annotator_and_beats_the_majority():
    rates = [0.05, 0.6, 0.6, 0.7]  # as many annotators as classes, so the target has the logits' shape
    matrix = crowd(rates)
    score, criterion = fit(matrix, True)
    assert score > fit(matrix, False)[0] + 5
    np.testing.assert_allclose(criterion.annotators()["accuracy"], 1 - np.array(rates), atol=0.06)
    assert (
        (criterion.soft_labels.argmax(1) == TRUE).float().mean()
        > 0.9
        > (lt.Votes(matrix).majority == TRUE.numpy()).mean()
    )


@pytest.mark.parametrize("rates", [[0], [0, 0, 0]])
def test_right_votes_come_to_no_harm(rates):
    assert fit(crowd(rates, 0), True)[0] >= fit(crowd(rates, 0), False)[0] - 1


@pytest.mark.parametrize(("kind", "columns"), [("bank", 2), ("bank", 3), ("lookahead bank", 2)])
def test_with_trusted_rows_a_resumed_run_equals_an_unbroken_one(kind, columns):
    matrix, (x, true) = crowd([0.2, 0.5, 0.5]), blobs(100, 4, spread=2.0, seed=5)
    trusted, model, twin = TensorDataset(*(x, true, true)[:columns]), mlp(classes=4), mlp(classes=4)
    first, second, whole = (build(kind, m, trusted, lt.Votes(matrix)) for m in (model, model, twin))
    train(model, first, X, matrix, 10), second.load_state_dict(first.state_dict())
    train(model, second, X, torch.tensor(lt.Votes(matrix).majority), 20, start=10), train(twin, whole, X, matrix, 20)
    assert_same(second.state_dict(), whole.state_dict())
    assert second.suspects().given.min() >= 0
    with pytest.raises(ValueError, match="other"):
        build(kind, model, trusted, lt.Votes(matrix.flip(1))).load_state_dict(first.state_dict())


def test_thousands_of_annotators_take_memory_only_for_their_votes():
    rows = np.arange(3 * 1600) // 3
    votes = lt.Votes.from_table(rows, np.arange(len(rows)), TRUE[rows])
    model = mlp(classes=4)
    criterion = build("bank", model, None, votes)
    train(model, criterion, X, TRUE, 5)
    assert len(criterion.annotators()["votes"]) == 4800
    assert sum(value.nbytes for value in criterion.state_dict().values()) < 2**19


def test_the_classifier_learns_whom_to_believe():
    matrix = crowd([0.05, 0.7, 0.7, 0.7], gaps=0.1)[:600]
    votes = lt.Votes(matrix.index_fill(0, torch.tensor([0]), -100))
    fitted = lt.NoisyLabelClassifier((16,), random_state=0).fit(X[:600].numpy(), votes)
    assert fitted.annotators_["accuracy"] == pytest.approx([0.95, 0.3, 0.3, 0.3], abs=0.08)
    assert (
        (fitted.soft_labels_.argmax(1) == TRUE[:600].numpy()).mean()
        > 0.93
        > 0.8
        > np.mean(votes.majority == TRUE[:600].numpy())
    )
    with pytest.raises(ValueError, match="inconsistent numbers"):
        fitted.fit(X[:50].numpy(), votes)
