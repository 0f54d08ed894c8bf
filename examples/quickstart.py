"""Train on digits with 40% of the labels wrong, plainly and with the toolkit. No download; a few seconds."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from labelnoise_toolkit import IndexedDataset, SoftLabelBank, UniformNoiser

digits = load_digits()
order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
images, truth = torch.tensor(digits.data / 16, dtype=torch.float32)[order], torch.tensor(digits.target)[order]
noisy = UniformNoiser(0.4, random_state=0).corrupt(truth)
train, checked, test = slice(1200), slice(1200, 1300), slice(1300, None)

trusted = TensorDataset(images[checked], truth[checked], noisy[checked])  # 100 rows that someone verified
loader = DataLoader(IndexedDataset(TensorDataset(images[train], noisy[train])), batch_size=64, shuffle=True)

for name in ("plain training", "SoftLabelBank"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    criterion = SoftLabelBank(model, trusted, noisy[train])
    for _ in range(50):
        for x, y, i in loader:
            if name == "plain training":
                loss = nn.functional.cross_entropy(model(x), y)
            else:
                loss = criterion(model(x), y, inputs=x, index=i)  # the changed line
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"{name:>14}: {(model(images[test]).argmax(1) == truth[test]).float().mean():.1%} test accuracy")

suspects = criterion.suspects()
wrong = (noisy != truth)[suspects[:100].index].sum()
print(f"\nLabels to check first ({wrong} of the top 100 really are wrong):\n{suspects}")
