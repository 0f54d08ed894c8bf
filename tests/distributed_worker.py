"""Run by test_distributed.py under torchrun. Any failed assertion fails the launch."""

import os
from functools import partial
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
import torch
from support import ALL, DEFAULTS, PUBLISHED, T3, assert_same, build, mlp, noisy_blobs, opened, rows_at, setup, train
from test_loops import Wrapped
from test_positions import tagged, tagger
from torch import distributed as dist
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import labelnoise_toolkit as lt
from labelnoise_toolkit.meta import teacher
from labelnoise_toolkit.relabel import kernel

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


def check_images_under_fsdp2():
    """One rank's batch is large enough to be read in halves, and the other's is not."""
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(24, 3)
    model, (x, y, trusted) = sharded(nn.Sequential(*layers)), noisy_blobs()
    images, trusted = x.view(-1, 1, 4, 5), [(row.view(1, 4, 5), true, given) for row, true, given in trusted]
    criterion = opened(build("net", model, trusted, y))
    train(model, criterion, images, y, 17, batch=[64, 8][dist.get_rank()])  # as far as the check of class numbers
    assert_ranks_agree(criterion)


def check_tokens():
    """The ranks have different numbers of sentences and of tokens, and sometimes one has none."""
    (x, given, trusted), model = tagged(), nn.parallel.DistributedDataParallel(tagger())
    criterion, optimizer = opened(lt.MetaLabelNet(model, trusted)), torch.optim.SGD(model.parameters(), 0.05)
    for step in range(9):
        index = rows_at(step, len(x), 64).tensor_split([0 if step == 5 else 20])[dist.get_rank()]
        optimizer.zero_grad()
        criterion(model(x[index]), given[index], inputs=x[index], index=index).backward()
        optimizer.step()
    assert_ranks_agree(criterion)
    assert_ranks_agree(model)


def check_distributed_checkpoint():
    def holder(model, criterion):
        return nn.ModuleDict({"model": model, "criterion": criterion})

    model, criterion, x = run("bank", mlp(), sharded, lambda step: BATCH // 2)
    fresh = holder(*setup("bank", sharded(mlp(seed=1)))[:2])
    with TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        dcp.save(get_model_state_dict(holder(model, criterion)), checkpoint_id=folder[0])
        state = get_model_state_dict(fresh)
        dcp.load(state, checkpoint_id=folder[0])
        dist.barrier()
    set_model_state_dict(fresh, state)
    assert_same(fresh["criterion"].state_dict(), criterion.state_dict())
    torch.testing.assert_close(fresh["model"](x), model(x))


def revise(rows):
    x, y, _ = noisy_blobs()
    criterion = lt.TRevision.as_published(T3, lr=0.01)
    for scale in 1, 2, 3:
        criterion(scale * x[rows, :3], y[rows])
    return criterion.slack


def main():
    kinds = [kind for kind in ALL if kind not in PUBLISHED]
    alone = {kind: run_alone(kind) for kind in kinds}
    with patch.object(teacher, "is_sharded"), patch.object(kernel, "is_sharded"):  # a mock's answer is true
        alone_as_if_sharded = {kind: run_alone(kind) for kind in DEFAULTS}
    slack_alone = revise(slice(None))
    dist.init_process_group("gloo")
    torch.testing.assert_close(
        revise(slice(50, None) if dist.get_rank() else slice(50)), slack_alone, rtol=0, atol=1e-6
    )
    check_images_under_fsdp2()
    check_tokens()
    check_distributed_checkpoint()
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
    with pytest.raises(ValueError, match="FSDP"):
        run("lookahead bank", mlp(), sharded, lambda step: BATCH // 2)
    with pytest.raises(ValueError, match="one process"):
        setup("published bank")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
