"""SoftLabelBank on two processes: torchrun --nproc-per-node 2 examples/distributed.py"""

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from labelnoise_toolkit import IndexedDataset, SoftLabelBank, UniformNoiser

distributed.init_process_group("gloo")
torch.manual_seed(0)  # every rank builds the same data
digits, order = load_digits(), torch.randperm(1797)
images, truth = torch.tensor(digits.data / 16, dtype=torch.float32)[order], torch.tensor(digits.target)[order]
noisy = UniformNoiser(0.4, random_state=0).corrupt(truth)
trusted = TensorDataset(images[1200:1300], truth[1200:1300], noisy[1200:1300])
train = IndexedDataset(TensorDataset(images[:1200], noisy[:1200]))
sampler: DistributedSampler[int] = DistributedSampler(train)
loader = DataLoader(train, batch_size=32, sampler=sampler)

model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)))
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
criterion = SoftLabelBank(model, trusted, noisy[:1200])  # all labels, on every rank
for epoch in range(30):
    sampler.set_epoch(epoch)
    for x, y, i in loader:
        optimizer.zero_grad()
        criterion(model(x), y, inputs=x, index=i).backward()
        optimizer.step()

if distributed.get_rank() == 0:
    print(f"test accuracy: {(model.module(images[1300:]).argmax(1) == truth[1300:]).float().mean():.1%}")
distributed.barrier()  # no rank leaves while another is still at work
distributed.destroy_process_group()
