"""The default criteria's occasional pass over trusted rows."""

import copy

import pytest
import torch
from support import DEFAULTS, assert_same, build, mlp, noisy_blobs, snapshot, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

pytestmark = pytest.mark.usefixtures("rehearsing")


def first_loss(kind, model, trusted=None):
    """A batch of 96 takes in all 48 trusted rows."""
    x, y, own = noisy_blobs()
    x, trusted = x.double(), TensorDataset(own.tensors[0].double(), *own.tensors[1:]) if trusted is None else trusted
    logits = model.double()(x[:96])
    return logits, build(kind, model, trusted, y, 0)(logits, y[:96], inputs=x[:96], index=torch.arange(96)), trusted


@pytest.mark.parametrize("kind", DEFAULTS)
def test_the_gradient_gains_that_of_the_trusted_loss_and_follows_the_loss_scale(kind):
    model = mlp().insert(1, nn.BatchNorm1d(32))
    logits, loss, trusted = first_loss(kind, model)
    weights, twin, before = list(model.parameters()), copy.deepcopy(model), snapshot(model)
    (slope,) = torch.autograd.grad(loss, logits, retain_graph=True)
    through_logits = torch.autograd.grad(logits, weights, slope, retain_graph=True)
    F.cross_entropy(twin(trusted.tensors[0]), trusted.tensors[1]).backward()
    (1024 * loss).backward()
    for weight, own, other in zip(weights, through_logits, twin.parameters()):
        torch.testing.assert_close(weight.grad, 1024 * (own + 1.5 * other.grad))
    assert_same(before, model.state_dict())


def test_the_pass_waits_until_the_users_activations_are_freed_and_leaves_the_random_stream():
    model, events = mlp().insert(2, nn.Dropout(0.2)), []
    model[0].register_forward_hook(
        lambda _, __, output: (
            output.register_hook(lambda grad: events.append(("backward", len(grad)))) and None
            if output.requires_grad
            else None
        )
    )
    loss = first_loss("bank", model)[1]
    stream = torch.get_rng_state()
    loss.backward()
    assert events == [("backward", 96), ("backward", 48)]
    assert torch.equal(stream, torch.get_rng_state())


def test_a_trusted_row_of_nans_does_not_reach_the_weights():
    model, (x, true, given) = mlp(), noisy_blobs()[2].tensors
    first_loss("net", model, TensorDataset(x.index_fill(0, torch.tensor(3), torch.nan), true, given))[1].backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize(("rows", "passes"), [(511, 0), (512, 3)])
def test_only_an_ample_set_is_trained_on_and_only_every_twelfth_step(rows, passes, monkeypatch):
    monkeypatch.undo()
    model, (x, y, trusted), sizes = mlp(), noisy_blobs(trusted=rows), []
    model.register_forward_hook(lambda _, __, output: sizes.append(len(output)) if output.requires_grad else None)
    train(model, build("bank", model, trusted, y), x, y, 30)
    assert sizes.count(16) == passes and len(sizes) == 30 + passes
