"""The models that the benchmarks train."""

from itertools import pairwise

from torch import Tensor, nn


def mlp(width: int, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, classes)
    )


def conv_net(classes: int) -> nn.Module:
    """The thesis's eight layers at about a quarter of their width, for 32 x 32 colour images."""
    layers: list[nn.Module] = []
    for number, (before, after) in enumerate(pairwise([3, 16, 16, 32, 32, 64, 64])):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
        layers += [nn.MaxPool2d(2)] * (number % 2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 256), nn.ReLU(), nn.Linear(256, classes))


class TokenModel(nn.Module):
    """Two transformer or LSTM layers of width 128 over a vocabulary of 2,000."""

    def __init__(self, classes: int, recurrent: bool) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(2000, 128), nn.Linear(128, classes)
        block = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
        self.body = nn.LSTM(128, 128, 2, batch_first=True) if recurrent else nn.TransformerEncoder(block, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.body(self.embed(tokens))
        return self.head((states[0] if isinstance(states, tuple) else states).mean(1))
