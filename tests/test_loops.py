"""The loop habits that people really have."""

import copy
from types import SimpleNamespace

import pytest
import torch
from support import (
    ALL,
    DEFAULTS,
    META,
    PUBLISHED,
    assert_same,
    build,
    mlp,
    noisy_blobs,
    opened,
    rows_at,
    setup,
    train,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import labelnoise_toolkit as lt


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
