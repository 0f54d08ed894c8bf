"""A binary model with one logit."""

import numpy as np
import pytest
import torch
from hypothesis import given as for_all
from hypothesis import strategies as st
from support import ALL, DEFAULTS, assert_same, blobs, build, mlp, opened, snapshot, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_toolkit as lt
from labelnoise_toolkit import _batch, _criterion
from labelnoise_toolkit.meta.features import FeatureReader

T2 = np.array([[0.8, 0.2], [0.3, 0.7]])
X, TRUE = blobs(352, 2)
GIVEN = lt.UniformNoiser(0.2, 0).corrupt(TRUE)
MATRIX = {"forward": lt.ForwardCorrection, "reweight": lt.ImportanceReweight, "revision": lt.TRevision}
MATRIX["published revision"] = lt.TRevision.as_published


class Shaped(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.layers, self.form = mlp(classes=1), form

    def forward(self, x):
        return self.form(self.layers(x))


def make(kind, model, form=lambda labels: labels):
    if kind in MATRIX:
        return MATRIX[kind](T2)
    return opened(build(kind, model, TensorDataset(X[256:], form(TRUE[256:]), form(GIVEN[256:])), form(GIVEN[:256])))


@for_all(st.lists(st.tuples(st.floats(-20, 20), st.integers(0, 1)), min_size=1, max_size=6))
def test_losses_against_their_formulas(rows):
    z, y = (np.array(column) for column in zip(*rows))
    probs = 1 / (1 + np.exp(np.stack([z, -z], 1)))
    own, noisy = probs[range(len(y)), y], (probs @ T2)[range(len(y)), y]
    for criterion, expected in [
        (lt.GCE(0.5), 2 * (1 - own**0.5)),
        (lt.SCE(0.1, 1), -0.1 * np.log(own) + 4 * (1 - own)),
        (lt.Bootstrap(0.8), -0.8 * np.log(own) - 0.2 * np.log(probs.max(1))),
        (lt.ForwardCorrection(T2), -np.log(noisy)),
        (lt.ImportanceReweight(T2), -own / noisy * np.log(own)),
    ]:
        assert criterion(torch.tensor(z), torch.tensor(y).double()).item() == pytest.approx(expected.mean(), abs=1e-9)


def test_class_weights_and_smoothing_are_those_of_binary_cross_entropy():
    z, y = X[:40, :1].double(), GIVEN[:40, None].double()
    weighted = lt.SCE(1, 0, weight=[1, 3], reduction="sum")(z, y)
    torch.testing.assert_close(
        weighted, F.binary_cross_entropy_with_logits(z, y, pos_weight=torch.tensor(3), reduction="sum")
    )
    smoothed = lt.SCE(1, 0, label_smoothing=0.2)(z, y)
    torch.testing.assert_close(smoothed, F.binary_cross_entropy_with_logits(z, 0.8 * y + 0.1))


@pytest.mark.parametrize("kind", [*ALL, "published revision"])
def test_every_form_trains_as_a_model_whose_first_logit_is_zero(kind):
    runs = []
    for output, labels in [
        (lambda z: torch.cat([torch.zeros_like(z), z], 1), lambda y: y),
        (lambda z: z, lambda y: y.float()[:, None]),
        (torch.squeeze, lambda y: y.float()),
        (lambda z: (z[:, 0],), lambda y: y.bool()[:, None]),
    ]:
        model = Shaped(output)
        criterion = make(kind, model, labels)
        losses = train(model, criterion, X[:256], labels(GIVEN[:256]), 6, 85)  # the fourth batch has one row
        runs.append({"losses": losses, **model.state_dict(), **criterion.state_dict()})
    for run in runs[1:]:
        assert_same(runs[0], run, 1e-3 if kind == "lookahead net" else 1e-5)  # its Adam magnifies rounding


@pytest.mark.parametrize("kind", DEFAULTS)
def test_the_defaults_find_wrong_labels_and_evaluate_as_binary_cross_entropy(kind):
    model, x, y = mlp(classes=1), X[:256], GIVEN[:256, None].float()
    criterion = make(kind, model, lambda labels: labels.float()[:, None])
    train(model, criterion, x, y, 40)
    found = criterion.suspects(*[DataLoader(TensorDataset(x, y), 100)] * (kind == "net"))
    wrong = np.flatnonzero((GIVEN != TRUE)[:256])
    assert np.isin(found.index[: len(wrong)], wrong).mean() > 0.9
    targets = criterion.eval().targets(model(x), y)
    torch.testing.assert_close(criterion.loss(model(x), targets), F.binary_cross_entropy_with_logits(model(x), y))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda z, y: (z, 0.9 * y), "Pass 0 or 1"),
        (lambda z, y: (z, 2 * y - 1), "Pass 0 or 1"),
        (lambda z, y: (z, y * torch.nan), "Pass 0 or 1"),
        (lambda z, y: (z, 2 * y.long()), "out of range for 2 classes"),
        (lambda z, y: (z[0], y), "one class number a row"),
        (lambda z, y: (z.sigmoid().squeeze(1), y), "ends in a sigmoid"),
        (lambda z, y: ((z[:, 0], X[:32]), y.long()), "return them alone"),
    ],
)
def test_what_is_no_binary_logit_or_label_is_refused_and_changes_nothing(change, message):
    model = mlp(classes=1)
    criterion = make("bank", model)
    before = snapshot(criterion)
    with pytest.raises(ValueError, match=message):
        criterion(*change(model(X[:32]), GIVEN[:32].float()), inputs=X[:32], index=torch.arange(32))
    assert_same(before, criterion.state_dict())


def test_a_fraction_on_an_unchecked_call_counts_as_no_label_and_is_reported(monkeypatch):
    for module in _batch, _criterion:
        monkeypatch.setattr(module, "on_host", lambda tensor: False)
    criterion, z = lt.GCE(), torch.tensor([1.0, 2.0])
    for _ in range(4):
        expected = criterion(z, torch.tensor([1.0, -100]))
    assert criterion(z, torch.tensor([1, 0.4])) == expected
    with pytest.raises(ValueError, match="recent call"):
        criterion.metrics()


@pytest.mark.parametrize(
    "columns", [(TRUE * 0.9,), (TRUE * 2.0,), (TRUE, torch.ones(352))], ids=["soft", "not binary", "weights"]
)
def test_other_floats_are_no_trusted_labels(columns):
    with pytest.raises(TypeError, match="whole class number"):
        lt.MetaLabelNet(mlp(classes=1), TensorDataset(X, *columns))


def test_the_head_is_not_mistaken_for_a_later_layer_with_one_output():
    class WithValue(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.value = mlp(classes=1), nn.Linear(20, 1)

        def forward(self, x):
            return {"logits": 2 * self.body(x)[:, 0], "value": self.value(x)}

    model = WithValue()
    torch.testing.assert_close(FeatureReader(model, None).read(X).features[-1], model.body[:4](X))
