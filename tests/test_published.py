"""The published algorithms against float64 oracles that use neither higher nor the toolkit."""

import copy

import higher
import pytest
import torch
from support import T3, assert_same, blobs, build, snapshot
from torch import nn
from torch.func import functional_call, grad, jacrev
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import labelnoise_toolkit as lt
from labelnoise_toolkit.published.step import LookAhead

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
    assert len(calls) == 1 + 3  # the first call rehearses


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


@pytest.mark.parametrize("kind", ["published bank", "published net"])
def test_every_spaces_the_meta_steps_and_skips_no_trusted_rows(kind, monkeypatch):
    model, moved, starts = network(), [], []
    criterion = build(kind, model, TRUSTED, Y, 2)
    trusted, labels = criterion._trusted, lambda: criterion.soft_labels if "bank" in kind else criterion.soft_labels(X)
    criterion.method.look_ahead = LookAhead(model, trusted, ALPHA, None, every=3)
    monkeypatch.setattr(trusted, "take", lambda start, n, take=trusted.take: starts.append(start) or take(start, n))
    for _ in range(9):
        logits = model(X)
        before = labels()
        criterion(logits, Y, inputs=X, index=INDEX)
        moved.append(not torch.allclose(before.double(), labels().double(), rtol=1e-5, atol=0))
    assert moved == [False, False, True, False, False, True, False, False, True]
    assert starts[-3:] == [0, B, 2 * B]


class Margins(nn.Module):
    """torch has no second derivative for this."""

    def forward(self, x):
        return x + nn.functional.multi_margin_loss(x, x.argmax(1), reduction="none")[:, None]


@pytest.mark.parametrize("kind", ["published bank", "published net"])
def test_a_model_that_cannot_look_ahead_is_refused_before_the_warm_up(kind):
    model = network().append(Margins())
    criterion = build(kind, model, TRUSTED, Y, 100)
    with pytest.raises(ValueError, match="second derivatives"):
        criterion(model(X), Y, inputs=X, index=INDEX)
    assert criterion.step == 0


@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 0.5, 3.0], dtype=torch.float64)])
def test_t_revision_against_autograd_and_torchs_adam(weight):
    torch.manual_seed(0)
    criterion = lt.TRevision.as_published(T3, warmup_steps=2, lr=0.01, weight_decay=0.1, weight=weight)
    slack = torch.zeros(C, C, dtype=torch.float64, requires_grad=True)
    adam, target = torch.optim.Adam([slack], 0.01, weight_decay=0.1), torch.tensor([0, 2, 2, 1, 0, 2, -100])
    for step in range(7):
        ours = torch.randn(7, C, dtype=torch.float64, requires_grad=True)
        theirs, given = ours.detach().requires_grad_(), target[:6]
        probs = theirs[:6].softmax(1)
        ratio = (probs / (probs @ (T3 + slack)))[INDEX, given]
        losses = (ratio.detach() if step < 2 else ratio) * F.cross_entropy(theirs[:6], given, reduction="none")
        expected = losses.mean() if weight is None else losses @ weight[given] / weight[given].sum()
        adam.zero_grad()
        expected.backward()
        adam.step()
        loss = criterion(ours, target)
        loss.backward()
        torch.testing.assert_close(
            (loss, ours.grad, criterion.slack), (expected, theirs.grad, slack), rtol=0, atol=1e-12
        )
        saved, criterion = (
            criterion,
            lt.TRevision.as_published(T3, warmup_steps=2, lr=0.01, weight_decay=0.1, weight=weight),
        )
        criterion.load_state_dict(saved.state_dict())
    assert (criterion.transition.sum(1) > 1.05).all()


def test_t_revision_learns_nothing_from_validation_or_a_step_that_is_not_finite():
    criterion, logits = lt.TRevision.as_published(T3), X[:, :C]
    criterion(logits, Y)
    before = criterion.slack
    criterion(logits * torch.nan, Y)
    criterion.eval()(logits, Y)
    assert before.any() and torch.equal(before, criterion.slack)
