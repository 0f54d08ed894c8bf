"""Several labels a row: the noiser, the noise model against a float64 oracle, and training."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import average_precision_score
from support import assert_same, mlp, opened, snapshot, train
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import labelnoise_toolkit as lt
from labelnoise_toolkit.relabel.multi_label import LabelNoise

MISSING = [0.0, 0.2, 0.35, 0.5]
X = torch.randn(4000, 20, generator=torch.Generator().manual_seed(0))
TRUE = (X[:, :4] + X[:, 4:8] > 0.7).float()
GIVEN = lt.MultiLabelNoiser(MISSING, random_state=0).corrupt(TRUE)


def test_the_noiser_flips_each_label_at_its_own_rates():
    noiser = lt.MultiLabelNoiser(MISSING, [0.1, 0, 0, 0.3], random_state=0)
    noisy = noiser.corrupt(TRUE)
    assert ((TRUE - noisy).relu().sum(0) / TRUE.sum(0)).tolist() == pytest.approx(MISSING, abs=0.04)
    assert ((noisy - TRUE).relu().sum(0) / (1 - TRUE).sum(0)).tolist() == pytest.approx([0.1, 0, 0, 0.3], abs=0.03)
    assert np.array_equal(noiser.flip_mask_, noisy != TRUE)


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, pd.DataFrame, lambda rows: np.array(rows) == 1])
def test_the_noiser_gives_labels_back_in_their_own_form(form):
    labels = form(TRUE.long().tolist())
    noisy = lt.MultiLabelNoiser(MISSING, random_state=0).corrupt(labels)
    assert type(noisy) is type(labels) and np.asarray(noisy).dtype == np.asarray(labels).dtype
    assert np.array_equal(noisy, GIVEN) and np.array_equal(labels, TRUE)


def test_the_noiser_leaves_gaps_and_refuses_bad_input():
    assert lt.MultiLabelNoiser(1, 1).corrupt([[1, -100, 0]]) == [[0, -100, 1]]
    for rates, labels, cause in [(2, [[1]], "from 0 to 1"), ([0, 0], [[1]], "one for each"), (0, [[2]], "0 and 1")]:
        with pytest.raises(ValueError, match=cause):
            lt.MultiLabelNoiser(rates).corrupt(labels)


def test_each_labels_matrix_is_counted_on_trusted_rows_and_drawn_to_the_common_one():
    noise, place = LabelNoise(0.35), torch.arange(4).repeat(4000)
    noise.expect(TRUE.shape)
    true, coded = TRUE.flatten().long(), noise.labels_at(place, GIVEN.flatten().long())
    likelihood = noise.fit_with_trusted(F.one_hot(true).double(), coded, true, coded, 4000)
    counts = np.einsum("ikc,ikj->kcj", *(np.eye(2)[labels.long()] for labels in (TRUE, GIVEN)))
    expected = counts + 20 * counts.sum(0) / counts.sum((0, 2))[:, None]
    expected /= expected.sum(2, keepdims=True)
    np.testing.assert_allclose(noise.matrix(2), expected, atol=1e-4)
    np.testing.assert_allclose(likelihood.exp(), expected[place, :, GIVEN.flatten().long()], atol=1e-4)
    assert noise.class_shares[1] == pytest.approx(TRUE.mean().item(), abs=0.01)


def test_without_correction_it_is_binary_cross_entropy_on_the_known_labels():
    logits, known = X[:50, :4].double(), X[:50, 10:14] > -1
    loss = lt.MetaLabelNet(mlp(), None, multi_label=True).eval()(logits, GIVEN[:50].where(known, -100))
    torch.testing.assert_close(loss, F.binary_cross_entropy_with_logits(logits[known], GIVEN[:50][known].double()))


@pytest.mark.parametrize("columns", [0, 2, 3])
def test_missing_positives_are_found(columns):
    trusted = TensorDataset(*[column[1000:1200] for column in (X, TRUE, GIVEN)][:columns]) if columns else None
    precisions = []
    for ours in False, True:
        model = mlp(classes=4, hidden=128)
        criterion = lt.MetaLabelNet(model, trusted, multi_label=True).train(ours)
        train(model, criterion, X[:1000], GIVEN[:1000], 600, optimizer=torch.optim.Adam(model.parameters(), 3e-3))
        precisions.append(average_precision_score(TRUE[1200:], model(X[1200:]).detach()))
    assert precisions[1] > precisions[0] + 0.02
    missing = criterion.transition_matrix[:, 1, 0]
    assert missing[0] < 0.15 and missing[3] > 0.3
    top = criterion.suspects(TensorDataset(X[:1000], GIVEN[:1000]))[:50]
    assert (TRUE != GIVEN)[top.index, top.position].float().mean() > 0.8


def test_a_run_resumes_and_other_shapes_are_refused():
    models = mlp(classes=4), mlp(classes=4)
    whole, broken, resumed = (opened(lt.MetaLabelNet(models[k], None, multi_label=True)) for k in (0, 1, 1))
    train(models[0], whole, X, GIVEN, 20)
    train(models[1], broken, X, GIVEN, 9)
    resumed.load_state_dict(broken.state_dict())
    train(models[1], resumed, X, GIVEN, 20, start=9)
    assert_same(state := snapshot(whole), resumed.state_dict())
    for logits, target, cause in [(X[:, :3], GIVEN[:, :3], "Keep their number"), (X[:, :4], GIVEN[:, 0], "both of")]:
        with pytest.raises(ValueError, match=cause):
            whole(logits, target, inputs=X)
    assert_same(whole.state_dict(), state)
    with pytest.raises(ValueError, match="not from a"):
        lt.MetaLabelNet(models[0], None).load_state_dict(state)
    with pytest.raises(ValueError, match="multi_label=True"):
        lt.MetaLabelNet(models[0], None)(models[0](X), GIVEN, inputs=X)
