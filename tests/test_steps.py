"""The three public steps of a call: targets, loss and trusted loss."""

import copy

import pytest
import torch
from support import DEFAULTS, META, assert_same, blobs, build, mlp, noisy_blobs, plain, setup, snapshot, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import labelnoise_toolkit as lt

ROWS = torch.arange(128, 256)


@pytest.mark.parametrize("kind", META)
def test_the_steps_add_up_to_a_call_and_only_the_first_learns(kind):
    model, criterion, x, y = setup(kind)

    def by_steps(logits, target, **keywords):
        targets = criterion.targets(logits, target, **keywords)
        before = snapshot(criterion)
        criterion.loss(2 * logits, targets), criterion.trusted_loss(targets)
        assert_same(before, criterion.state_dict())
        assert not targets.probs.requires_grad
        return criterion.loss(logits, targets) + criterion.trusted_loss(targets)

    assert torch.equal(train(model, by_steps, x, y, 10), train(*setup(kind), 10)) and criterion.step == 10
    with pytest.raises(ValueError, match="same rows"):
        criterion.loss(model(x), criterion.targets(model(x[ROWS]), y[ROWS], inputs=x[ROWS], index=ROWS))


def test_the_target_and_the_loss_follow_the_formulas_on_the_methods_page():
    x, true = blobs(1500, spread=3)
    x, y, model, index = (
        x.double(),
        lt.UniformNoiser(0.4, 0).corrupt(true),
        mlp(hidden=128).double(),
        torch.arange(1500),
    )
    y[::9] = -100
    criterion = build("bank", model, None, y, config=lt.RelabelConfig(boost_scale=1))  # so that the gate is half open
    train(model, criterion, x, y, 200, 128, torch.optim.Adam(model.parameters(), 0.01))
    logits = model(x)
    targets = criterion.targets(logits, y, index=index)
    state = {key.removeprefix("method."): value.double() for key, value in criterion.state_dict().items()}
    gate, label = criterion.metrics()["gate"], F.one_hot(y.clamp(min=0)) * (y >= 0)[:, None]
    trained = (targets.weight > 0)[:, None]
    model_score = state["bank.model.values"] - state["memorisation.boost"] * label * trained + state["pool.offsets"]
    posterior = (state["pool.weights"][0] * model_score + label.double() @ state["noise.columns"][:3]).softmax(1)
    expected = (1 - gate) * label.double() + gate * posterior
    expected[y < 0] *= (3 * posterior[y < 0].square().sum(1, keepdim=True) - 1) / 2
    assert 0.3 < gate < 1 and (~trained).sum() == pytest.approx(0.05 * 1300 * 8 / 9, abs=3)
    torch.testing.assert_close(criterion.soft_labels, posterior)
    torch.testing.assert_close(targets.probs * targets.weight[:, None], expected * trained)
    loss = -(expected * trained * logits.log_softmax(1)).sum() / expected.sum()
    torch.testing.assert_close(criterion.loss(logits, targets), loss)


@pytest.mark.parametrize("kind", DEFAULTS)
def test_warm_up_is_cross_entropy_on_the_rows_that_are_not_held_out(kind):
    (x, y), model = blobs(2200), mlp()
    criterion, logits = build(kind, model, None, y, reduction="none"), model(x)
    losses = criterion(logits, y, inputs=x, index=torch.arange(2200))
    assert (losses == 0).sum() == pytest.approx(100, abs=3)
    torch.testing.assert_close(losses[losses > 0], F.cross_entropy(logits, y, reduction="none")[losses > 0])


@pytest.mark.parametrize("kind", DEFAULTS)
def test_the_trusted_term_is_in_the_value_and_the_gradient_and_leaves_the_buffers(kind):
    model, (x, y, trusted) = mlp().insert(1, nn.BatchNorm1d(32)).double(), noisy_blobs()
    criterion = build(kind, model, trusted, y, 0, config=lt.RelabelConfig(trusted_weight=3))
    x, logits = x[ROWS].double(), model(x[ROWS].double())
    targets, twin, before = (
        criterion.targets(logits, y[ROWS], inputs=x, index=ROWS),
        copy.deepcopy(model),
        snapshot(model),
    )
    rows, shares = targets.trusted.rows, (trusted.tensors[1].bincount() + 1) / 99
    adjusted = twin(rows.inputs.double()) + (shares / criterion.method.noise.class_shares).log()
    expected = 3 * F.cross_entropy(adjusted, rows.true, reduction="sum") / 128
    found = criterion.trusted_loss(targets)
    torch.testing.assert_close(found, expected)
    found.backward(), expected.backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert_same(before, model.state_dict())


@pytest.mark.parametrize("kind", DEFAULTS)
def test_with_the_trusted_term_off_the_whole_gradient_passes_through_the_logits(kind):
    model, criterion, x, y = setup(kind, config=lt.RelabelConfig(trusted_weight=0))
    for _ in range(9):
        criterion(model(x[ROWS]).detach().requires_grad_(), y[ROWS], inputs=x[ROWS], index=ROWS).backward()
    assert all(weight.grad is None for weight in model.parameters())


def test_the_rows_that_weigh_the_evidence_are_never_trained_on():
    (model, criterion, x, y), seen = setup("net"), set()
    for _ in range(40):
        term = criterion.targets(model(x[:32]), y[:32], inputs=x[:32]).trusted
        seen |= set() if term is None else set(term.rows.inputs[:, 0].tolist())
    calibration = criterion.method.steering.calibration.take(0, 96).inputs[:, 0].tolist()
    assert len(seen) == 32 and len(calibration) == 64 and seen.isdisjoint(calibration)


def test_a_trusted_row_of_nans_does_not_reach_the_weights():
    (x, y, trusted), model = noisy_blobs(), mlp()
    rows, true, given = trusted.tensors
    criterion = build(
        "net", model, TensorDataset(rows.index_fill(0, torch.arange(0, 96, 5), torch.nan), true, given), y
    )
    assert train(model, criterion, x, y, 20).isfinite().all()
    assert all(value.isfinite().all() for value in [*model.parameters(), *criterion.state_dict().values()])


@pytest.mark.parametrize("kind", DEFAULTS)
def test_masked_classes_give_plain_cross_entropy_while_the_gate_is_shut(kind):
    model, criterion, x, y = setup(kind, mlp(classes=4), warmup_steps=9)
    logits = model(x[:32]).index_fill(1, torch.tensor(3), -torch.inf)
    torch.testing.assert_close(criterion(logits, y[:32], inputs=x[:32], index=ROWS[:32] - 128), plain(logits, y[:32]))


def test_logits_that_were_reshaped_outside_the_model_are_refused_on_the_first_call():
    model, x = mlp(), blobs(40)[0].view(8, 5, 20)
    with pytest.raises(ValueError, match="inside the model"):
        lt.MetaLabelNet(model, None, warmup_steps=50)(model(x).flatten(0, 1), torch.zeros(40).long(), inputs=x)
