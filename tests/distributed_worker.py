"""Run by test_distributed.py under torchrun. Any failed assertion fails the launch."""

import os

import pytest
import torch
from support import ALL, DEFAULTS, PUBLISHED, assert_same, build, mlp, noisy_blobs, rows_at, setup, train
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

STEPS, BATCH = 20, 128


def assert_ranks_agree(criterion):
    states = [None, None]
    dist.all_gather_object(states, criterion.state_dict())
    assert_same(*states)


def run(kind, model, wrap, first_share):
    x, y, trusted = noisy_blobs()
    model = wrap(model)
    criterion, optimizer = build(kind, model, trusted, y), torch.optim.SGD(model.parameters(), 0.05)
    for step in range(STEPS):
        index = rows_at(step, len(y), BATCH).tensor_split([first_share(step)])[dist.get_rank()]
        inputs = x[index]
        optimizer.zero_grad()
        criterion(model(inputs), y[index], inputs=inputs, index=index).backward()
        optimizer.step()
        assert_ranks_agree(criterion)
    return model, criterion, x


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in model[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def main():
    kinds, alone = [kind for kind in ALL if kind not in PUBLISHED], {}
    for kind in kinds:
        model, criterion, x, y = setup(kind)
        train(model, criterion, x, y, STEPS, BATCH)
        alone[kind] = model(x)
    dist.init_process_group("gloo")
    wraps = [nn.parallel.DistributedDataParallel, sharded]
    if os.environ.get("WITH_ACCELERATE"):
        from accelerate import Accelerator

        wraps.append(Accelerator(cpu=True).prepare)
    for kind in kinds:
        for wrap in wraps if kind in DEFAULTS else wraps[:1]:
            model, _, x = run(kind, mlp(), wrap, lambda step: BATCH // 2)
            tolerance = 0.3 if wrap is sharded else 2e-3  # sharded models are read live, not through a slow copy
            torch.testing.assert_close(model(x), alone[kind], rtol=0, atol=tolerance)
        run(kind, mlp().insert(1, nn.BatchNorm1d(32)), wraps[0], lambda step: 20 + step)
        run(kind, mlp(), wraps[0], lambda step: BATCH if step % 3 == 2 else 1)  # a rank with no rows
    with pytest.raises(ValueError, match="one process"):
        setup("published bank")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
