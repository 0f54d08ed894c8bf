"""Run by test_distributed.py under torchrun. Any failed assertion fails the launch."""

import os
from functools import partial
from unittest.mock import patch

import pytest
import torch
from support import ALL, DEFAULTS, PUBLISHED, assert_same, build, mlp, noisy_blobs, opened, rows_at, setup, train
from test_loops import Wrapped
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from labelnoise_toolkit.meta import teacher
from labelnoise_toolkit.relabel import trusted_rows

STEPS, BATCH = 20, 128


def assert_ranks_agree(criterion):
    states = [None, None]
    dist.all_gather_object(states, criterion.state_dict())
    assert_same(*states)


def run(kind, model, wrap, first_share):
    x, y, trusted = noisy_blobs()
    model = wrap(model)
    criterion, optimizer = opened(build(kind, model, trusted, y)), torch.optim.SGD(model.parameters(), 0.05)
    for step in range(STEPS):
        index = rows_at(step, len(y), BATCH).tensor_split([first_share(step)])[dist.get_rank()]
        inputs = x[index]
        optimizer.zero_grad()
        criterion(model(inputs), y[index], inputs=inputs, index=index).backward()
        optimizer.step()
        assert_ranks_agree(criterion)
    return model, criterion, x


def run_alone(kind):
    model, criterion, x, y = setup(kind)
    train(model, criterion, x, y, STEPS, BATCH)
    return model(x)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in model[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def main():
    kinds = [kind for kind in ALL if kind not in PUBLISHED]
    alone = {kind: run_alone(kind) for kind in kinds}
    with patch.object(teacher, "is_sharded"), patch.object(trusted_rows, "is_sharded"):  # a mock's answer is true
        alone_as_if_sharded = {kind: run_alone(kind) for kind in DEFAULTS}
    dist.init_process_group("gloo")
    wraps = [nn.parallel.DistributedDataParallel, sharded]
    if os.environ.get("WITH_ACCELERATE"):
        from accelerate import Accelerator

        wraps.append(Accelerator(cpu=True).prepare)
    for kind in kinds:
        for wrap in wraps if kind in DEFAULTS else wraps[:1]:
            model, _, x = run(kind, mlp(), wrap, lambda step: BATCH // 2)
            expected = alone_as_if_sharded if wrap is sharded else alone
            torch.testing.assert_close(model(x), expected[kind], rtol=0, atol=2e-3)
        run(kind, mlp().insert(1, nn.BatchNorm1d(32)), wraps[0], lambda step: 20 + step)
        run(kind, mlp(), wraps[0], lambda step: BATCH if step % 3 == 2 else 1)  # a rank with no rows
    for how, option in [("plain", "find_unused_parameters"), ("reentrant checkpoint", "static_graph")]:
        model = run("bank", Wrapped(how), partial(wraps[0], **{option: True}), lambda step: BATCH // 2)[0]
        assert_ranks_agree(model)
    with pytest.raises(ValueError, match="one process"):
        setup("published bank")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
