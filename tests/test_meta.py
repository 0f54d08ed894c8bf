"""What the default criteria learn."""

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from support import DEFAULTS, accuracy, blobs, build, mlp, opened, plain, train
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_toolkit as lt
from labelnoise_toolkit.meta.features import FeatureReader

X, TRUE = blobs(2200, spread=1.5)


def fit(kind, given, trusted, steps=300, **options):
    model = mlp()
    criterion = plain if kind == "plain" else build(kind, model, trusted, given[:2000], 60, **options)
    train(model, criterion, X[:2000], given[:2000], steps, 64, torch.optim.Adam(model.parameters(), 3e-3))
    return model, criterion


@pytest.mark.parametrize("kind", DEFAULTS)
@pytest.mark.parametrize("columns", [2, 3])
def test_trusted_rows_undo_noise_that_outvotes_the_truth(kind, columns):
    given = lt.ClassDependentNoiser([[1, 0, 0], [0.7, 0.3, 0], [0, 0.2, 0.8]], 0).corrupt(TRUE)
    model, criterion = fit(kind, given, TensorDataset(*(X[2000:], TRUE[2000:], given[2000:])[:columns]))
    test = blobs(2000, spread=1.5, seed=1)
    assert accuracy(model, *test) > 92 > 75 > accuracy(fit("plain", given, None)[0], *test)
    assert criterion.metrics()["trust"] > 0.9


@pytest.mark.parametrize("kind", DEFAULTS)
def test_suspects_are_the_wrong_rows(kind):
    given = lt.UniformNoiser(0.2, 0).corrupt(TRUE)
    given[:10] = -100
    _, criterion = fit(kind, given, None)
    loader = DataLoader(lt.IndexedDataset(TensorDataset(X[:2000], given[:2000])), 300, shuffle=True)
    table = criterion.suspects(*[loader] * (kind == "net"), classes=["a", "b", "c"])
    assert sorted(table.index) == list(range(10, 2000)) and (np.diff(table.confidence) <= 0).all()
    assert table.given.tolist() == ["abc"[c] for c in given[table.index]]
    assert average_precision_score((given != TRUE)[table.index], table.confidence) > 0.95
    assert np.mean(table[:300].suggested == np.array(list("abc"))[TRUE[table[:300].index]]) > 0.95


def test_the_net_learns_from_unlabelled_rows_and_labels_new_ones():
    given = lt.UniformNoiser(0.3, 0).corrupt(TRUE)
    given[200:2000] = -100
    model, criterion = fit("net", given, TensorDataset(X[2000:], TRUE[2000:]))
    new, truth = blobs(500, spread=1.5, seed=1)
    assert (criterion.soft_labels(new).argmax(1) == truth).float().mean() > 0.92 and model.training
    logits = model(new)
    (gradient,) = torch.autograd.grad(criterion(logits, torch.full((500,), -100), inputs=new), logits)
    assert gradient.abs().sum(1).min() > 0


def test_unlabelled_rows_that_the_teacher_cannot_tell_do_not_dilute_the_labelled_ones():
    model, y = mlp(), TRUE[:128].where(torch.arange(128) < 8, -100)
    torch.nn.init.zeros_(model[-1].weight), torch.nn.init.zeros_(model[-1].bias)
    criterion = opened(lt.MetaLabelNet(model, None, config=lt.RelabelConfig(balance_classes=False)))
    targets = criterion.targets(model(X[:128]), y, inputs=X[:128], index=torch.arange(128))
    assert criterion.metrics()["gate"] > 0.5 and targets.count.item() == pytest.approx(8)


def test_the_bank_starts_at_the_given_labels_and_has_no_suspects_yet():
    criterion = lt.SoftLabelBank(mlp(), None, [2, 0, -100], warmup_steps=5)
    torch.testing.assert_close(criterion.soft_labels, torch.tensor([[0, 0, 1], [1, 0, 0], [1 / 3] * 3]))
    with pytest.raises(ValueError, match="warm-up"):
        criterion.suspects()


def test_a_large_bank_is_held_in_half_precision_with_the_same_labels():
    given = lt.UniformNoiser(0.3, 0).corrupt(TRUE)
    full, half = (fit("bank", given, None, 120, max_gib=size)[1] for size in (1, 3 * 2000 * 3 / 2**30))
    assert half.state_dict()["method.bank.model.values"].dtype == torch.float16
    torch.testing.assert_close(half.soft_labels, full.soft_labels, rtol=0, atol=0.05)


@pytest.mark.parametrize(
    "device", ["meta", pytest.param("cuda", marks=pytest.mark.skipif("not torch.cuda.is_available()"))]
)
def test_a_bank_stays_on_its_own_device(device):
    _, criterion = fit("bank", TRUE, TensorDataset(X[2000:], TRUE[2000:]), 70, bank_device="cpu")
    places = {
        key: value.device.type for key, value in criterion.to(device).state_dict().items() if value.dim() and len(value)
    }
    assert all(place == ("cpu" if ".bank." in key else device) for key, place in places.items() if key != "layout")


@pytest.mark.parametrize("kind", DEFAULTS)
def test_state_does_not_grow_with_training(kind):
    trusted = TensorDataset(X[2000:], TRUE[2000:])
    short, long = (fit(kind, TRUE, trusted, steps)[1].state_dict() for steps in (100, 400))
    assert {key: value.shape for key, value in short.items()} == {key: value.shape for key, value in long.items()}


@pytest.mark.parametrize("by_view", [False, True])
def test_images_give_the_features_of_one_plain_pass(by_view):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.head = torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(36, 3)

        def forward(self, x):
            x = self.convolution(x)
            return self.head(x.view(len(x), -1) if by_view else x.flatten(1))

    model, images = Net().double(), torch.randn(33, 3, 5, 5, dtype=torch.float64)
    (features,), logits = FeatureReader(model, None).read(images)
    torch.testing.assert_close((features, logits), (model.convolution(images).flatten(1), model(images)))
