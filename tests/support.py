"""Small data, models and a training loop that the tests share."""

import copy

import torch
from torch import nn
from torch.utils.data import TensorDataset

import labelnoise_toolkit as lt

T3 = torch.tensor([[0.7, 0.2, 0.1], [0.0, 0.6, 0.4], [0.05, 0.15, 0.8]], dtype=torch.float64)  # not doubly stochastic
DEFAULTS = ["bank", "net"]
PUBLISHED = ["published bank", "published net"]
LOOKAHEAD = ["lookahead bank", "lookahead net"]
RELABELLERS = DEFAULTS + LOOKAHEAD
META = RELABELLERS + PUBLISHED
ALL = ["forward", "reweight", "revision", "gce", "sce", "bootstrap", "elr", *META]


def blobs(rows, classes=3, width=20, spread=1.0, seed=0, shares=None):
    centres = torch.randn(classes, width, generator=torch.Generator().manual_seed(99))
    rng = torch.Generator().manual_seed(seed)
    y = torch.multinomial(torch.ones(classes) if shares is None else shares, rows, True, generator=rng)
    return centres[y] + spread * torch.randn(rows, width, generator=rng), y


def mlp(width=20, classes=3, hidden=32, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, classes)
    return nn.Sequential(*layers)


def noisy_blobs(rows=256, trusted=96):
    """Enough rows that some are held out, and enough trusted rows that some are trained on."""
    x, true = blobs(rows + trusted)
    given = lt.UniformNoiser(0.3, 0).corrupt(true)
    return x[:rows], given[:rows], TensorDataset(x[rows:], true[rows:], given[rows:])


def build(kind, model, trusted, labels, warmup_steps=2, **options):
    meta = {"warmup_steps": warmup_steps, **options}
    return {
        "forward": lambda: lt.ForwardCorrection(T3, **options),
        "reweight": lambda: lt.ImportanceReweight(T3, **options),
        "revision": lambda: lt.TRevision(T3, **options),
        "gce": lambda: lt.GCE(**options),
        "sce": lambda: lt.SCE(**options),
        "bootstrap": lambda: lt.Bootstrap(**options),
        "elr": lambda: lt.ELR(len(labels), **options),
        "bank": lambda: lt.SoftLabelBank(model, trusted, labels, **meta),
        "net": lambda: lt.MetaLabelNet(model, trusted, **meta),
        "lookahead bank": lambda: lt.SoftLabelBank(model, trusted, labels, steering="lookahead", **meta),
        "lookahead net": lambda: lt.MetaLabelNet(model, trusted, steering="lookahead", **meta),
        "published bank": lambda: lt.SoftLabelBank.as_published(model, trusted, labels, **meta),
        "published net": lambda: lt.MetaLabelNet.as_published(model, trusted, **meta),
    }[kind]()


def opened(criterion):
    """Load a state in which memorisation has been seen, unless this is a test of the warm-up."""
    state = criterion.state_dict()
    if "method.gate.memorising" in state and criterion.warmup_steps <= 2:
        criterion.load_state_dict({**state, "method.gate.memorising": torch.tensor(0.7)})
    return criterion


def setup(kind, model=None, **options):
    """A default criterion's gate starts open, so that a few steps exercise the whole method."""
    x, y, trusted = noisy_blobs()
    model = mlp() if model is None else model
    return model, opened(build(kind, model, trusted, y, **options)), x, y


def plain(logits, target, **_):
    return nn.functional.cross_entropy(logits, target)


def rows_at(step, rows, batch):
    """Batches as a function of the step alone, so that a run can start anywhere."""
    per_epoch = -(-rows // batch)
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(step // per_epoch))
    return order.split(batch)[step % per_epoch]


def train(model, criterion, x, y, steps, batch=32, optimizer=None, start=0):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05)
    losses = []
    for step in range(start, steps):
        index = rows_at(step, len(y), batch)
        inputs = x[index]
        loss = criterion(model(inputs), y[index], inputs=inputs, index=index)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


@torch.no_grad()
def accuracy(model, x, y):
    return 100 * (model.eval()(x).argmax(1) == y).float().mean().item()


def snapshot(module):
    return copy.deepcopy(module.state_dict())


def assert_same(a, b, tolerance=0.0):
    torch.testing.assert_close(dict(a), dict(b), rtol=tolerance, atol=tolerance)


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def draw(probs, seed=0):
    return torch.multinomial(probs, 1, generator=torch.Generator().manual_seed(1000 + seed))[:, 0]
