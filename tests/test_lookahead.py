"""Steering by the meta-gradient: against higher, finite differences and labels that only trusted rows can mend."""

import copy

import higher
import pytest
import torch
from support import LOOKAHEAD, RELABELLERS, accuracy, assert_same, blobs, build, mlp, plain, setup, train
from test_published import OPTIMIZERS
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import labelnoise_toolkit as lt
from labelnoise_toolkit.meta.features import FeatureReader
from labelnoise_toolkit.meta.teacher import Teacher
from labelnoise_toolkit.meta.trusted import TrustedSet
from labelnoise_toolkit.meta.unroll import step_response
from labelnoise_toolkit.meta.values import Clock
from labelnoise_toolkit.relabel.label_network import LabelNetwork
from labelnoise_toolkit.relabel.lookahead import LookAhead

X, Y = blobs(48, width=4)
X, XT, YT = X[:16].double(), X[16:].double(), Y[16:]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()


def centred_loss(logits, true):
    """Has the gradient of cross-entropy, less its mean over the rows."""
    mean_error = (logits.softmax(1) - F.one_hot(true, 3)).mean(0).detach()
    return F.cross_entropy(logits, true, reduction="sum") - (logits @ mean_error).sum()


@pytest.mark.parametrize("own_optimizer", [False, True])
def test_a_rows_slope_is_the_meta_gradient_that_higher_finds(own_optimizer):
    model = network()
    sgd, teacher = torch.optim.SGD(model.parameters(), 0.1), Teacher(FeatureReader(model, None))
    config = lt.RelabelConfig(lookahead_step=1e-7)
    steering = LookAhead(TrustedSet(TensorDataset(XT, YT)), config, sgd if own_optimizer else None, 1)
    with torch.no_grad():
        teacher.follow(0, 0.25), steering.follow(teacher, model(X), Clock(0, 0))
        slopes = steering.scores(teacher, X, teacher.read(X), model(X)).shared

    rows = steering.halves[0].take(0, 16)
    if not own_optimizer:
        gradients = torch.autograd.grad(centred_loss(model(rows.inputs), rows.true), list(model.parameters()))
        rates = [0.01 / size if (size := gradient.square().mean().sqrt()) > 1e-12 else 0 for gradient in gradients]
        sgd = torch.optim.SGD([{"params": [p], "lr": float(lr)} for p, lr in zip(model.parameters(), rates)])
    labels = model(X).softmax(1).detach().requires_grad_()  # the step is then 0, as is the first move
    with higher.innerloop_ctx(model, sgd) as (twin, unrolled):
        unrolled.step(F.cross_entropy(twin(X), labels))
        (gradient,) = torch.autograd.grad(centred_loss(twin(rows.inputs), rows.true), labels)
    expected = gradient.mean(1, keepdim=True) - gradient
    torch.testing.assert_close(slopes / slopes.norm(), expected / expected.norm(), rtol=0, atol=1e-6)


def test_a_move_removes_its_share_of_the_loss_and_earlier_ones_leak():
    model = network()
    teacher, config = Teacher(FeatureReader(model, None)), lt.RelabelConfig(lookahead_step=1e-6, lookahead_leak=0.25)
    steering, moves = LookAhead(TrustedSet(TensorDataset(XT, YT)), config, None, 3), []
    with torch.no_grad():
        teacher.follow(0, 0.25)
        for step in range(7):
            steering.follow(teacher, model(X), Clock(step, 0))
            moves.append(steering.moves.clone())
    rows = steering.halves[0].take(0, 16)
    gradient = torch.autograd.grad(centred_loss(model(rows.inputs), rows.true), list(model.parameters()))
    loss = F.cross_entropy(model(rows.inputs), rows.true, reduction="sum").detach()
    assert nn.utils.parameters_to_vector(gradient) @ moves[0][0] / loss == pytest.approx(-1e-6, rel=1e-6)
    assert torch.equal(moves[0], moves[2]) and not moves[2][1].any() and moves[3][1].any()
    assert (moves[6][0] - 1.75 * moves[0][0]).norm() < 1e-3 * moves[0][0].norm()


@pytest.mark.parametrize("kind", LOOKAHEAD)
def test_a_rate_that_is_far_too_high_cannot_spoil_training(kind):
    model, criterion, x, y = setup(kind, config=lt.RelabelConfig(lookahead_step=1e9), every=1)
    assert train(model, criterion, x, y, 40).isfinite().all()
    assert all(value.isfinite().all() for value in criterion.state_dict().values())
    assert (
        criterion.method.steering.moves.norm(dim=1).max()
        < 1.1 * nn.utils.parameters_to_vector(model.parameters()).norm()
    )


def test_a_move_that_has_broken_the_model_starts_again():
    model = mlp().double()
    x, y = blobs(256)
    train(model, plain, x.double(), y, 100)
    teacher = Teacher(FeatureReader(model, None))
    steering = LookAhead(TrustedSet(TensorDataset(x.double(), y)), lt.RelabelConfig(), None, 1)
    with torch.no_grad():
        like = model(x.double())
        teacher.follow(0, 0.25)
        steering.follow(teacher, like, Clock(0, 0))
        head = nn.utils.parameters_to_vector(model[-1].parameters())
        steering.moves[1, -len(head) :] = -2 * head  # it reverses every prediction
        assert steering.moves[1].norm() < nn.utils.parameters_to_vector(model.parameters()).norm()
        steering.follow(teacher, like, Clock(1, 0))
    assert steering.moves[0].any() and not steering.moves[1].any()


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "plain"])
def test_the_unrolled_step_against_finite_differences_of_a_real_optimizer(name):
    model = network()
    optimizer = OPTIMIZERS[name](model[0].parameters())
    train(model, plain, XT, YT, 3, optimizer=optimizer)
    weights, before = list(model.parameters()), copy.deepcopy(optimizer.state_dict()["state"])
    gradients = torch.autograd.grad(plain(model(X), Y[:16]), weights)

    def stepped(scale):
        twin, real = copy.deepcopy((model, optimizer))
        for weight, gradient in zip(twin.parameters(), gradients):
            weight.grad = scale * gradient
        real.step()
        return nn.utils.parameters_to_vector(twin.parameters()).detach()

    found = nn.utils.parameters_to_vector(step_response(optimizer, weights, list(gradients)))
    torch.testing.assert_close(found, (stepped(1 - 1e-5) - stepped(1 + 1e-5)) / 2e-5, rtol=0, atol=1e-8)
    assert found[:25].all() and not found[25:].any()
    assert_same(before, optimizer.state_dict()["state"])


def test_the_label_network_learns_from_features_and_labels_and_from_rows_without_one():
    (features, labels), part = blobs(512, width=6), LabelNetwork()
    given = F.one_hot(labels.roll(1)) * (torch.arange(512) % 2)[:, None].float()
    slopes = features[:, :3] / 2 - given
    for rows in 30 * torch.arange(512).split(64):
        part.learn(features[rows], given[rows], slopes[rows])
    assert (part(features, given) - slopes).square().mean() < 0.02 * slopes.var()


@pytest.mark.parametrize("kind", RELABELLERS)
@pytest.mark.parametrize("columns", [2, 3])
def test_trusted_rows_mend_a_rule_that_mislabels_a_whole_region(kind, columns):
    x, true = blobs(4400, 4)
    given = ((true + 1) % 4).where(x[:, 0] > x[:, 0].quantile(0.7), true)
    trusted, scores = TensorDataset(*(x[4000:], true[4000:], given[4000:])[:columns]), []
    for robust in False, True:
        model = mlp(classes=4, hidden=64)
        criterion = build(kind, model, trusted, given[:4000], 100) if robust else plain
        train(model, criterion, x[:4000], given[:4000], 700, 64, torch.optim.AdamW(model.parameters(), 3e-3))
        scores.append(accuracy(model, *blobs(4000, 4, seed=1)))
    assert scores[0] < 75 and scores[1] > 90


@pytest.mark.parametrize("kind", LOOKAHEAD)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_the_users_adamw_it_moves_and_never_trains_on_trusted_rows(kind, dtype):
    model = mlp().to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    _, criterion, x, y = setup(kind, model, optimizer=optimizer, every=2)
    assert train(model, criterion, x.to(dtype), y, 12, optimizer=optimizer).isfinite().all()
    steering, x = criterion.method.steering, x[:8].to(dtype)
    assert steering.refreshes == 6 and steering.moves.norm(dim=1).min() > 0
    assert criterion.targets(model(x), y[:8], inputs=x, index=torch.arange(8)).trusted is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"steering": "ahead"}, "steering must be"),
        ({"every": 2}, "belong to the look-ahead"),
        ({"steering": "lookahead", "every": 0}, "every"),
        ({"steering": "lookahead", "trusted": None}, "two trusted rows"),
        ({"steering": "lookahead", "optimizer": torch.optim.SGD(network().parameters(), 0.1)}, "none of the model's"),
    ],
)
def test_bad_options_are_refused_at_construction(options, cause):
    with pytest.raises(ValueError, match=cause):
        lt.MetaLabelNet(network(), **{"trusted": TensorDataset(XT, YT), **options})


def test_as_published_takes_every_and_refuses_the_other_methods_options():
    assert setup("published bank", every=3)[1].method.look_ahead.every == 3
    with pytest.raises(TypeError, match="steering"):
        setup("published net", steering="lookahead")


def test_the_trusted_gradient_takes_a_quarter_of_the_users_batch_at_a_time():
    model, sizes = network(), []
    x, y = X.repeat(4, 1), torch.arange(64) % 3
    criterion = lt.SoftLabelBank(model, TensorDataset(x.repeat(2, 1), y.repeat(2)), y, steering="lookahead")
    logits = model(x)
    model.register_forward_hook(lambda _, inputs, output: sizes.extend([len(output)] * output.requires_grad))
    criterion(logits, y, inputs=x, index=torch.arange(64))
    assert sizes == [16] * 4
