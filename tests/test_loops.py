"""The models and loop habits that people really have."""

import copy
from types import SimpleNamespace

import pytest
import torch
from support import (
    ALL,
    DEFAULTS,
    META,
    PUBLISHED,
    accuracy,
    assert_same,
    blobs,
    build,
    mlp,
    noisy_blobs,
    opened,
    plain,
    rows_at,
    setup,
    train,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_toolkit as lt
from labelnoise_toolkit._compat import unwrap
from labelnoise_toolkit.meta.features import FeatureReader


class Wrapped(nn.Module):
    """The test MLP, reached in other ways. Each must give the plain MLP's run."""

    def __init__(self, how):
        super().__init__()
        layers = mlp()
        self.head, self.body, self.how = layers[-1], layers[:-1], how  # the head is not registered last
        self.unused = nn.Linear(32, 3)

    def forward(self, left, right=None):
        x = left if right is None else torch.cat([left, right], 1)
        if "checkpoint" in self.how:
            x = x.clone().requires_grad_()
            return checkpoint(lambda x: self.head(self.body(x)), x, use_reentrant="reentrant" in self.how)
        features = self.body(x)
        logits = self.head(features)
        if self.how == "auxiliary":
            self.unused(features.flip(1))
        return {"object": SimpleNamespace(logits=logits), "dict": {"logits": logits}}.get(self.how, logits)


STEPS = 14  # past the first pass over the rows, after which a bank asks the teacher about only some batches


def reference(kind):
    return train(*setup(kind), STEPS)


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("how", ["object", "dict", "auxiliary", "checkpoint", "reentrant checkpoint", "rebound"])
def test_other_routes_to_the_same_logits_give_the_same_run(kind, how):
    model = Wrapped(how)
    if how == "rebound":  # as accelerate does
        original = model.body.forward
        model.body.forward = lambda x: original(x)
    if kind in PUBLISHED and "reentrant" in how:
        with pytest.raises(ValueError, match="use_reentrant=False"):
            train(*setup(kind, model), 8)
    else:
        torch.testing.assert_close(train(*setup(kind, model), STEPS), reference(kind))


@pytest.mark.parametrize("kind", META)
@pytest.mark.parametrize("keywords", [False, True])
def test_tuple_and_mapping_inputs(kind, keywords):
    model, (x, y, trusted) = Wrapped("plain"), noisy_blobs()
    if keywords:
        rows = [{"left": row[:5], "right": row[5:], "labels": true, "given": given} for row, true, given in trusted]
    else:
        rows = [((row[:5], row[5:]), true, given) for row, true, given in trusted]
    inner = opened(build(kind, model, rows, y))

    def criterion(logits, target, inputs, index):
        parts = inputs[:, :5], inputs[:, 5:]
        return inner(logits, target, inputs=dict(zip(("left", "right"), parts)) if keywords else parts, index=index)

    torch.testing.assert_close(train(model, criterion, x, y, STEPS), reference(kind))


@pytest.mark.parametrize("kind", DEFAULTS)
def test_another_forward_pass_before_the_call_does_no_harm(kind):
    model, inner, x, y = setup(kind)

    def criterion(logits, target, **keywords):
        model(x[-32:])
        return inner(logits, target, **keywords)

    torch.testing.assert_close(train(model, criterion, x, y, STEPS), reference(kind))


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("style", ["wrapper", "in place", "whole step"])
def test_compile(kind, style):
    torch.compiler.reset()
    model, (x, y, trusted) = mlp(), noisy_blobs()
    if style == "in place":
        model.compile(backend="aot_eager")
    elif style == "wrapper":
        model = torch.compile(model, backend="aot_eager")
    criterion = inner = opened(build(kind, model, trusted, y))
    if style == "whole step":
        step = torch.compile(lambda x, y, i: inner(model(x), y, inputs=x, index=i), backend="aot_eager")

        def criterion(logits, target, inputs, index):
            return step(inputs, target, index)

    torch.testing.assert_close(train(model, criterion, x, y, STEPS), reference(kind))


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif("not torch.cuda.is_available()"))]
)
def test_autocast_scaler_accumulation_clipping_and_schedule(kind, dtype, device):
    def run(low_precision):
        model, criterion, x, y = setup(kind)
        model, x, y = model.to(device), x.to(device), y.to(device)
        optimizer, scaler = (
            torch.optim.SGD(model.parameters(), 0.05),
            torch.amp.GradScaler(device, 256, enabled=low_precision),
        )
        schedule, losses = torch.optim.lr_scheduler.StepLR(optimizer, 2), []
        for step in range(8):
            index = rows_at(step, len(y), 32)
            with torch.autocast(device, dtype, enabled=low_precision):
                losses.append(criterion(model(x[index]), y[index], inputs=x[index], index=index))
            scaler.scale(losses[-1] / 2).backward()
            if step % 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                scaler.step(optimizer), scaler.update(), schedule.step(), optimizer.zero_grad()
        assert all(v.element_size() >= 4 for v in criterion.state_dict().values() if v.is_floating_point())
        return torch.stack(losses)

    torch.testing.assert_close(run(True), run(False), rtol=0.15, atol=0.05)


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casting_the_model_and_criterion_keeps_state_precise(kind, dtype):
    model, criterion, x, y = setup(kind)
    train(model, criterion, x, y, 4)
    before = copy.deepcopy(criterion.state_dict())
    nn.ModuleList([model, criterion]).to("cpu", dtype)
    assert_same(before, criterion.state_dict())
    assert train(model, criterion, x.to(dtype), y, 20, start=4).isfinite().all()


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


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("optimizer", [torch.optim.RMSprop, torch.optim.Adafactor])
def test_workers_repeated_rows_and_other_optimizers(kind, optimizer):
    model, criterion, x, y = setup(kind)
    optimizer, rows = optimizer(model.parameters(), 1e-3), [0, 1, 1, 2, 0, 1, 9, 7] * 5
    for inputs, target, index in DataLoader(lt.IndexedDataset(TensorDataset(x, y)), 8, sampler=rows, num_workers=1):
        optimizer.zero_grad()
        criterion(model(inputs), target, inputs=inputs, index=index).backward()
        optimizer.step()
    assert criterion.step == 5 and all(p.isfinite().all() for p in model.parameters())
    if "bank" in kind:
        torch.testing.assert_close(criterion.soft_labels.sum(1), torch.ones(256))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("kind", ["forward", "reweight", "revision", *DEFAULTS])
def test_a_cuda_step_between_refits_does_not_wait_for_the_device(kind):
    model, criterion, x, y = setup(kind)
    model, x, y = model.cuda(), x.cuda(), y.cuda()
    train(model, criterion, x, y, 24)  # the next step trains on trusted rows too
    index = torch.arange(32, device="cuda")
    inputs, target = x[index], y[index]
    torch.cuda.set_sync_debug_mode("error")
    try:
        criterion(model(inputs), target, inputs=inputs, index=index).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(v.is_cuda for k, v in criterion.state_dict().items() if v.dim() > 1 and v.dtype != torch.float64)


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
