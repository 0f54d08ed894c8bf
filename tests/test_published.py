"""The published algorithms against float64 oracles that use neither higher nor the toolkit."""

import copy

import higher
import pytest
import torch
from support import assert_same, blobs, build, snapshot
from torch import nn
from torch.func import functional_call, grad, jacrev
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import labelnoise_toolkit as lt

B, C, ALPHA = 6, 3, 0.5
X, Y = blobs(2 * B, width=4)
X, XT, Y, YT = X[:B].double(), X[B:].double(), Y[:B], Y[B:]
TRUSTED, INDEX = TensorDataset(XT, YT), torch.arange(B)
OPTIMIZERS = {
    "plain": None,
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adam": lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.01, amsgrad=True, eps=1e-3),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.1),
}


def network(norm=True):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 5), nn.BatchNorm1d(5) if norm else nn.Identity(), nn.Tanh(), nn.Linear(5, C)
    ).double()


def divergence(logits, label_logits):
    return (logits.softmax(-1) * (logits.log_softmax(-1) - label_logits.log_softmax(-1))).mean()


def finite_differences(model, optimizer, label_logits):
    def trusted_loss(labels):
        twin, real = copy.deepcopy((model, optimizer))
        real.zero_grad()
        divergence(twin(X), labels).backward()
        real.step()
        return F.cross_entropy(twin(XT), YT).detach()

    nudges = 1e-5 * torch.eye(B * C, dtype=torch.float64).view(-1, B, C)
    return (
        torch.stack([trusted_loss(label_logits + h) - trusted_loss(label_logits - h) for h in nudges]).view(B, C) / 2e-5
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_mslg_step_against_finite_differences_of_a_real_optimizer(name):
    model, start = network(), 10.0 * F.one_hot(Y, C).double()
    own = OPTIMIZERS[name] and OPTIMIZERS[name](model.parameters())
    for _ in range(3 if own else 0):  # so that it has state
        own.zero_grad()
        F.cross_entropy(model(X), Y).backward()
        own.step()
    before = own and copy.deepcopy(own.state_dict()["state"])
    moved = start - 50 * finite_differences(model, own or torch.optim.SGD(model.parameters(), ALPHA), start)
    criterion = lt.SoftLabelBank.as_published(model, TRUSTED, Y, warmup_steps=0, beta=50, optimizer=own)
    logits = model(X)
    loss = criterion(logits, Y, inputs=X, index=INDEX)
    assert (moved - start).abs().max() > 1e-3
    torch.testing.assert_close(criterion.soft_labels.log(), moved.log_softmax(1), rtol=0, atol=1e-7)
    entropy = -(logits.softmax(1) * logits.log_softmax(1)).mean()
    torch.testing.assert_close(loss, divergence(logits, moved) + entropy, rtol=0, atol=1e-7)
    if own:
        assert_same(before, own.state_dict()["state"])


def test_mslg_step_against_equation_5_24():
    model, start = network(norm=False), 10.0 * F.one_hot(Y, C).double()
    theta = {name: p.detach() for name, p in model.named_parameters()}
    row_gradient = grad(lambda w, x, label: divergence(functional_call(model, w, x), label))
    steps = [row_gradient(theta, x, label) for x, label in zip(X, start)]
    ahead = {name: theta[name] - ALPHA * sum(step[name] for step in steps) / B for name in theta}
    meta = [grad(lambda w, x=x, y=y: F.cross_entropy(functional_call(model, w, x), y))(ahead) for x, y in zip(XT, YT)]

    def similarity(labels):
        rows = [row_gradient(theta, x, label) for x, label in zip(X, labels)]
        return sum((row[name] * other[name]).sum() for row in rows for other in meta for name in theta) / B

    expected = start + ALPHA * 4000 / B * jacrev(similarity)(start)
    criterion = lt.SoftLabelBank.as_published(model, TRUSTED, Y, warmup_steps=0)
    criterion(model(X), Y, inputs=X, index=INDEX)
    torch.testing.assert_close(criterion.soft_labels.log(), expected.log_softmax(1), rtol=0, atol=1e-9)


def test_algorithm_3_against_a_linear_layer_torchs_adam_and_a_frozen_encoder():
    model = network()
    criterion = lt.MetaLabelNet.as_published(model, TRUSTED, warmup_steps=0)
    criterion(model(X), Y, inputs=X)
    encoder, state = copy.deepcopy(model[:3]).eval(), snapshot(criterion)
    weight = nn.Parameter(state["method.weight"])
    adam = torch.optim.Adam([weight], 1e-3, weight_decay=1e-4)
    adam.state[weight] = {
        "step": torch.tensor(1.0),
        "exp_avg": state["method.mean"],
        "exp_avg_sq": state["method.square"],
    }
    sgd = torch.optim.SGD(model.parameters(), ALPHA)
    for _ in range(3):
        labels = encoder(X).detach() @ weight[:-1] + weight[-1]
        adam.zero_grad()
        labels.backward(finite_differences(model, sgd, labels.detach()))
        adam.step()
        sgd.zero_grad()
        criterion(model(X), torch.full((B,), -100), inputs=X).backward()
        sgd.step()
    torch.testing.assert_close(criterion.soft_labels(XT), (encoder(XT) @ weight[:-1] + weight[-1]).softmax(1))


def test_a_repeated_row_gets_the_sum_of_its_gradients():
    model, twice = network(norm=False), torch.cat([INDEX, INDEX])
    first, second = (build("published bank", model, TRUSTED, Y, 0) for _ in range(2))
    first(model(X), Y, inputs=X, index=INDEX)
    second(model(X[twice]), Y[twice], inputs=X[twice], index=twice)
    torch.testing.assert_close(first.soft_labels, second.soft_labels)


def test_a_zero_gradient_through_fresh_adam_gives_no_nan():
    model = network(norm=False)
    inputs = X * torch.tensor([1, 1, 1, 0])
    criterion = build("published bank", model, TRUSTED, Y, 0, optimizer=torch.optim.Adam(model.parameters(), eps=1e-3))
    criterion(model(inputs), Y, inputs=inputs, index=INDEX)
    assert criterion.state_dict()["method.changes.values"].abs().sum() > 0


def test_what_cannot_be_exact_is_refused():
    model = network()
    with pytest.raises(TypeError, match="SGD, Adam and AdamW"):
        build("published net", model, TRUSTED, Y, optimizer=torch.optim.RMSprop(model.parameters()))
    with pytest.raises(ValueError, match="none of the model's"):
        build("published net", model, TRUSTED, Y, optimizer=torch.optim.SGD(network().parameters(), 0.1))
    with pytest.raises(ValueError, match="needs trusted rows"):
        build("published bank", model, None, Y)


@pytest.mark.parametrize("kind", ["published bank", "published net"])
def test_every_step_is_unrolled_by_higher(kind, monkeypatch):
    calls, unroll = [], higher.optim.DifferentiableOptimizer.step
    monkeypatch.setattr(
        higher.optim.DifferentiableOptimizer, "step", lambda *args, **kw: calls.append(1) or unroll(*args, **kw)
    )
    model = network(norm=False)
    criterion = build(kind, model, TRUSTED, Y, 0)
    for _ in range(3):
        criterion(model(X), Y, inputs=X, index=INDEX)
    assert len(calls) == 3


def test_labels_move_under_adamw_on_bfloat16_weights_as_they_do_in_float32():
    moves = []
    for dtype in torch.float32, torch.bfloat16:
        model, x = network(norm=False).to(dtype), X.to(dtype)
        adamw = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-2)
        F.cross_entropy(model(x), Y).backward()
        adamw.step()
        criterion = build("published bank", model, TRUSTED, Y, 0, optimizer=adamw)
        criterion(model(x), Y, inputs=x, index=INDEX)
        moves.append(criterion.state_dict()["method.changes.values"].flatten())
    assert F.cosine_similarity(*moves, dim=0) > 0.95 and moves[1].norm() == pytest.approx(moves[0].norm(), rel=0.25)
