"""Weights, smoothing, mixup and a known matrix in the meta criteria."""

import numpy as np
import pytest
import torch
from support import (
    DEFAULTS,
    META,
    RELABELLERS,
    T3,
    accuracy,
    assert_same,
    blobs,
    build,
    mlp,
    plain,
    rows_at,
    setup,
    snapshot,
    train,
)
from torch.nn import functional as F

import labelnoise_toolkit as lt

ROWS, CLASSES = torch.arange(64), torch.tensor([0.002, 0.01, 0.001], dtype=torch.float64)


@pytest.mark.parametrize("kind", META)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_in_warm_up_the_weighted_loss_is_torchs(kind, reduction):
    options = {"weight": CLASSES, "label_smoothing": 0.1, "reduction": reduction}
    model, criterion, x, y = setup(kind, mlp().double(), warmup_steps=9, **options)
    logits = model(x[ROWS].double())
    found = criterion(logits, y[ROWS], inputs=x[ROWS].double(), index=ROWS)
    torch.testing.assert_close(found, F.cross_entropy(logits, y[ROWS], **options))


@pytest.mark.parametrize("kind", DEFAULTS)
def test_weights_fall_on_the_soft_targets_and_the_trusted_rows(kind):
    model, criterion, x, y = setup(kind, mlp().double(), weight=CLASSES, label_smoothing=0.1)
    x, sample = x.double(), torch.linspace(0, 2, 64, dtype=torch.float64)
    train(model, criterion, x, y, 8)
    logits = model(x[ROWS])
    targets = criterion.targets(logits, y[ROWS], inputs=x[ROWS], index=ROWS, sample_weight=sample)
    losses, worth = (
        F.cross_entropy(logits, targets.probs, CLASSES, reduction="none", label_smoothing=0.1),
        targets.probs @ CLASSES,
    )
    assert targets.probs.amax(1).min() < 0.9
    torch.testing.assert_close(criterion.loss(logits, targets), losses @ sample / (worth @ sample))
    rows = targets.trusted.rows
    trusted = F.cross_entropy(
        model(rows.inputs.double()) + targets.trusted.offset, rows.true, CLASSES, reduction="sum", label_smoothing=0.1
    )
    torch.testing.assert_close(criterion.trusted_loss(targets), 3 * trusted / worth.sum())


def test_mixed_targets_give_the_mix_of_the_two_losses():
    model, criterion, x, y = setup("bank", mlp().double())
    x, rows = x.double(), torch.arange(256)
    train(model, criterion, x, y, 8)
    targets, logits = criterion.targets(model(x), y, inputs=x, index=rows), model(0.3 * x + 0.7 * x.roll(1, 0))
    shares = 0.3 * F.one_hot(rows, 300).double() + 0.7 * F.one_hot(rows.roll(1), 300).double()
    expected = 0.3 * criterion.loss(logits, targets) + 0.7 * criterion.loss(logits.roll(-1, 0), targets)
    assert not targets.weight.all()
    torch.testing.assert_close(criterion.loss(logits, targets.mix(shares)), expected)
    with pytest.raises(ValueError, match="arange"):
        targets.mix(shares[:, :3])


def test_mixup_on_the_targets_does_no_worse_than_on_the_labels():
    (x, true), scores = blobs(2000, 5, spread=2.0), []
    y = lt.UniformNoiser(0.5, 0).corrupt(true)
    for robust in False, True:
        model, rng = mlp(classes=5, hidden=128), np.random.default_rng(0)
        criterion, optimizer = build("bank", model, None, y, 0), torch.optim.AdamW(model.parameters(), 5e-3)
        for step in range(700):
            index, share = rows_at(step, 2000, 100), rng.beta(0.4, 0.4)
            shares = share * torch.eye(100) + (1 - share) * torch.eye(100).roll(1, 0)
            logits = model(shares @ x[index])
            if robust:
                loss = criterion.loss(logits, criterion.targets(model(x[index]), y[index], index=index).mix(shares))
            else:
                loss = plain(logits, shares @ F.one_hot(y[index], 5).float())
            optimizer.zero_grad(), loss.backward(), optimizer.step()
        scores.append(accuracy(model, *blobs(5000, 5, spread=2.0, seed=1)))
    assert scores[1] > scores[0] + 3


@pytest.mark.parametrize("kind", META)
def test_mixup_as_two_calls_is_refused(kind):
    model, criterion, x, y = setup(kind)
    logits, other = model(x[ROWS]), ROWS.roll(1)
    criterion(logits, y[ROWS], inputs=x[ROWS], index=ROWS)
    before = snapshot(criterion)
    with pytest.raises(ValueError, match="as mixup does"):
        criterion(logits, y[other], inputs=x[ROWS], index=other)
    assert_same(before, criterion.state_dict())


@pytest.mark.parametrize("kind", RELABELLERS)
def test_a_known_matrix_is_used_and_kept(kind):
    model, criterion, x, y = setup(kind, transition=T3)
    assert train(model, criterion, x, y, 20).isfinite().all()
    np.testing.assert_allclose(criterion.transition_matrix, T3, atol=2e-6)
    criterion.load_state_dict(criterion.state_dict())
    with pytest.raises(ValueError, match="transition has 2 classes"):
        train(*setup(kind, transition=np.eye(2)), 1)


class OnNodes(torch.nn.Module):
    """A two-layer graph convolution, whose input is the numbers of the nodes that are wanted."""

    def __init__(self, features, neighbours):
        super().__init__()
        torch.manual_seed(0)
        self.pooled = torch.cat([features, features[neighbours].mean(1)], 1)
        self.neighbours, self.first, self.head = neighbours, torch.nn.Linear(40, 64), torch.nn.Linear(128, 3)

    def forward(self, nodes):
        hidden = self.first(self.pooled).relu()
        return self.head(torch.cat([hidden, hidden[self.neighbours].mean(1)], 1)[nodes])


@pytest.mark.parametrize("with_trusted", [False, True])
def test_a_loss_on_some_nodes_of_a_graph(with_trusted):
    (features, true), nodes = blobs(2000, spread=2.5), torch.arange(2000)
    given, scores = lt.UniformNoiser(0.4, 0).corrupt(true), []
    neighbours = (
        (torch.rand(2000, 2000, generator=torch.Generator().manual_seed(0)) + 0.002 * (true == true[:, None]))
        .topk(3)
        .indices
    )
    trusted = (
        torch.utils.data.TensorDataset(nodes[1200:1300], true[1200:1300], given[1200:1300]) if with_trusted else None
    )
    for ours in False, True:
        model = OnNodes(features, neighbours)
        criterion = lt.SoftLabelBank(model, trusted, given[:1200]).train(ours)
        train(model, criterion, nodes[:1200], given[:1200], 150, 1200, torch.optim.Adam(model.parameters(), 0.01))
        scores.append(accuracy(model, nodes[1300:], true[1300:]))
    assert scores[1] > scores[0] + 10


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_torchvisions_transforms_give_the_shares_in_which_they_mixed(name):
    transform = getattr(pytest.importorskip("torchvision.transforms.v2"), name)(num_classes=8)
    labels = torch.arange(8) % 3
    images = torch.eye(3)[labels, :, None, None].repeat(1, 1, 16, 16)  # each is the colour of its class
    targets = lt.MetaLabelNet(torch.nn.Identity(), None).eval().targets(torch.zeros(8, 3), labels)
    mixed, shares = transform(images, torch.arange(8))
    torch.testing.assert_close(targets.mix(shares).probs, mixed.mean((2, 3)))
