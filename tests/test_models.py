"""The kinds of model that people really have."""

import copy

import pytest
import torch
from support import (
    DEFAULTS,
    META,
    PUBLISHED,
    accuracy,
    blobs,
    build,
    mlp,
    noisy_blobs,
    plain,
    setup,
    train,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import labelnoise_toolkit as lt
from labelnoise_toolkit._compat import unwrap
from labelnoise_toolkit.meta.features import FeatureReader


class Sequence(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.head = nn.Linear(4, 8), nn.Linear(8, 3)
        attention = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.mix = attention if kind == "attention" else getattr(nn, kind)(8, 8, batch_first=True)

    def forward(self, x):
        mixed = self.mix(self.embed(x.view(-1, 5, 4)))
        return self.head((mixed[0] if isinstance(mixed, tuple) else mixed).mean(1))


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(3, 32))

    def forward(self, features):
        return 5 * F.normalize(features) @ F.normalize(self.prototypes).T


def tied():
    model = mlp(hidden=20)
    model[2].weight = model[0].weight
    return model


def frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(mlp(), peft.LoraConfig(r=2, target_modules=["0", "2"], modules_to_save=["4"]))


def convolutional():
    layers = nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Conv1d(8, 3, 1), nn.AdaptiveAvgPool1d(1)
    return nn.Sequential(nn.Unflatten(1, (4, 5)), *layers, nn.Flatten())


MODELS = {
    "lstm": lambda: Sequence("LSTM"),
    "gru": lambda: Sequence("GRU"),
    "attention": lambda: Sequence("attention"),
    "cosine head": lambda: mlp()[:-1].append(Cosine()),
    "no linear layer": convolutional,
    "linear only": lambda: nn.Linear(20, 3),
    "data parallel": lambda: nn.DataParallel(mlp()).cpu(),
    "tied": tied,
    "frozen": frozen,
    "lora": lora,
}


FEATURE_WIDTHS = {"lstm": [8], "gru": [8], "attention": [8], "no linear layer": [3], "linear only": [20]}
FEATURE_WIDTHS |= {"tied": [20, 20, 20]}


@pytest.mark.parametrize("name", MODELS)
def test_the_feature_layers_of_any_model_are_found(name):
    model, x = unwrap(MODELS[name]()).eval(), blobs(9)[0]
    features, logits = FeatureReader(model, None).read(x)
    assert [layer.shape for layer in features] == [(9, width) for width in FEATURE_WIDTHS.get(name, [20, 32, 32])]
    torch.testing.assert_close(logits, model(x))


@pytest.mark.parametrize("kind", DEFAULTS)
@pytest.mark.parametrize("name", MODELS)
def test_the_defaults_undo_noise_that_plain_training_cannot_on_any_model(kind, name):
    x, true = blobs(712)
    given, test = lt.ClassDependentNoiser([[1, 0, 0], [0.7, 0.3, 0], [0, 0, 1]], 0).corrupt(true), blobs(600, seed=1)

    def score(make):
        torch.manual_seed(0)
        model = MODELS[name]()
        train(model, make(model), x[:512], given[:512], 250, optimizer=torch.optim.Adam(model.parameters(), 0.01))
        return accuracy(model, *test)

    trusted = TensorDataset(x[512:], true[512:], given[512:])
    assert score(lambda model: build(kind, model, trusted, given[:512], 24)) > score(lambda _: plain) + 12


@pytest.mark.parametrize("name", sorted(set(MODELS) - {"data parallel"}))
def test_the_published_gradient_is_exact_on_any_model(name):
    torch.manual_seed(0)
    model, (x, y, trusted) = MODELS[name]().double(), noisy_blobs(16, 16)
    x, start = x.double(), 10.0 * F.one_hot(y, 3).double()
    direction = torch.randn_like(start)
    direction -= direction.mean(1, keepdim=True)

    def trusted_loss(labels):
        twin = copy.deepcopy(model)
        log_probs = twin(x).log_softmax(1)
        (log_probs.exp() * (log_probs - labels.log_softmax(1))).mean().backward()
        torch.optim.SGD(twin.parameters(), 0.5).step()
        return F.cross_entropy(twin(trusted.tensors[0].double()), trusted.tensors[1]).item()

    slope = (trusted_loss(start + 1e-5 * direction) - trusted_loss(start - 1e-5 * direction)) / 2e-5
    criterion = build("published bank", model, trusted, y, 0, beta=1)
    criterion(model(x), y, inputs=x, index=torch.arange(16))
    assert ((start - criterion.soft_labels.log()) * direction).sum().item() == pytest.approx(slope, rel=1e-4)


@pytest.mark.parametrize("kind", PUBLISHED)
@pytest.mark.parametrize("name", MODELS)
def test_the_published_methods_run_on_float32_kernels(kind, name):
    model, criterion, x, y = setup(kind, MODELS[name]())
    train(model, criterion, x, y, 3)
    before = criterion.state_dict()["method.changes.values" if "bank" in kind else "method.weight"].clone()
    assert train(model, criterion, x, y, 5).isfinite().all()
    assert not torch.equal(
        before, criterion.state_dict()["method.changes.values" if "bank" in kind else "method.weight"]
    )


def test_a_named_head_is_used_and_a_wrong_name_refused():
    model, criterion, x, y = setup("published net", convolutional(), head="4")
    train(model, criterion, x, y, 3)
    assert criterion.state_dict()["method.weight"].shape == (8 + 1, 3)
    with pytest.raises(ValueError, match="no layer 'fc'"):
        setup("net", head="fc")


class Adapted(nn.Module):
    """LoRA by hand, on a frozen weight that is held as a buffer."""

    def __init__(self, inputs, outputs, name="weight"):
        super().__init__()
        self.register_buffer(name, torch.randn(outputs, inputs) / inputs)
        self.down, self.up = nn.Linear(inputs, 4, bias=False), nn.Linear(4, outputs, bias=False)
        self.name, self.addresses = name, set()
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        self.addresses.add(getattr(self, self.name).data_ptr())
        return F.linear(x, getattr(self, self.name)) + self.up(self.down(x))


@pytest.mark.parametrize(
    ("layers", "widths"),
    [
        (lambda: [Adapted(20, 32), nn.ReLU(), Adapted(32, 3)], [20, 32]),
        (lambda: [nn.Linear(20, 4), nn.ReLU(inplace=True), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)], [20, 4, 8]),
        (lambda: [nn.Linear(20, 4), nn.Dropout(), nn.Linear(4, 3), nn.LogSoftmax(1)], [20, 4]),
    ],
)
def test_a_low_rank_bottleneck_is_no_feature_but_a_narrow_layer_is(layers, widths):
    torch.manual_seed(0)
    features, _ = FeatureReader(nn.Sequential(*layers()), None).read(blobs(9)[0])
    assert [layer.shape[1] for layer in features] == widths


@pytest.mark.parametrize("kind", META)
@pytest.mark.parametrize(("name", "width"), [("weight", 32), ("table", 4096)])
def test_frozen_weights_held_as_buffers_are_not_copied(kind, name, width):
    model, criterion, x, y = setup(kind, nn.Sequential(Adapted(20, width, name), nn.ReLU(), nn.Linear(width, 3)))
    train(model, criterion, x, y, 5)
    assert all(value.shape != (width, 20) for value in criterion.state_dict().values())
    assert name != "weight" or model[0].addresses == {model[0].weight.data_ptr()}
