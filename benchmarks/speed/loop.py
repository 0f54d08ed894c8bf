"""A training loop on random data, for each model and criterion that is timed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset
lazy import timm

import labelnoise_toolkit as lt

from ..models import DEVICE, Shape, mlp, thesis_cifar
from .textbook import TextbookMSLG

DEFAULTS = ("untrusted", "bank", "net", "bank_lookahead", "net_lookahead")
PUBLISHED, MATRIX = ("published", "textbook"), ("forward", "reweight", "revision")
_VOCABULARY = 2000


class TokenModel(nn.Module):
    """Two transformer or LSTM layers of width 128."""

    def __init__(self, shape: Shape, classes: int, recurrent: bool) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(_VOCABULARY, 128), nn.Linear(128, classes)
        block = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
        self.body = nn.LSTM(128, 128, 2, batch_first=True) if recurrent else nn.TransformerEncoder(block, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.body(self.embed(tokens))
        return self.head((states[0] if isinstance(states, tuple) else states).mean(1))


def resnet50(shape: Shape, classes: int) -> nn.Module:
    return timm.create_model("resnet50", num_classes=classes)


@dataclass(frozen=True)
class Case:
    """``steps`` spans a whole number of the default criteria's refit periods."""

    model: Callable[[Shape, int], nn.Module]
    shape: tuple[int, ...]
    methods: tuple[str, ...]
    steps: int = 64
    batch: int = 64
    classes: int = 10
    trusted: int = 512
    rows: int = 4096


_conv = partial(thesis_cifar, widths=(16, 32, 64))
CASES = {
    "conv": Case(_conv, (3, 32, 32), DEFAULTS + PUBLISHED + MATRIX, 128),
    "conv_1000_classes": Case(_conv, (3, 32, 32), MATRIX, 128, classes=1000),
    "transformer": Case(partial(TokenModel, recurrent=False), (32,), DEFAULTS + PUBLISHED, 128),
    "lstm": Case(partial(TokenModel, recurrent=True), (32,), DEFAULTS + PUBLISHED, 128),
    "mlp": Case(mlp, (784,), DEFAULTS, 1024, 128, trusted=128),
    "mlp_1000_trusted": Case(mlp, (784,), DEFAULTS, 1024, 128, trusted=1000),
    "clothing1m_size": Case(mlp, (2048,), DEFAULTS, 1024, 128, 14, 14_000, 1_000_000),
    "resnet50": Case(resnet50, (3, 224, 224), DEFAULTS + PUBLISHED, 128, 32, 14),
}


class Loop:
    """Inputs come from a pool of a few thousand, so that a million rows need no memory of their own."""

    def __init__(self, case: Case, method: str) -> None:
        torch.manual_seed(0)
        shape = max(min(4096, 2**25 // torch.Size(case.shape).numel()), case.trusted), *case.shape
        self.x = (torch.randint(_VOCABULARY, shape) if case.shape == (32,) else torch.randn(shape)).to(DEVICE)
        self.y = torch.randint(case.classes, (max(case.rows, case.trusted),), device=DEVICE)
        self.batch, self.model = case.batch, case.model(case.shape, case.classes).to(DEVICE)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3, momentum=0.9)
        true = self.y[: case.trusted]
        self.criterion = self._criterion(method, TensorDataset(self.x[: len(true)], true, true.roll(1)), case.classes)

    def _criterion(self, method: str, trusted: TensorDataset, classes: int) -> Any:
        model, labels = self.model, self.y
        return {
            "plain": lambda: lambda logits, target, **_: nn.functional.cross_entropy(logits, target),
            "bank": lambda: lt.SoftLabelBank(model, trusted, labels, warmup_steps=1),
            "untrusted": lambda: lt.SoftLabelBank(model, None, labels, warmup_steps=1),
            "net": lambda: lt.MetaLabelNet(model, trusted, warmup_steps=1),
            "bank_lookahead": lambda: lt.SoftLabelBank(model, trusted, labels, warmup_steps=1, steering="lookahead"),
            "net_lookahead": lambda: lt.MetaLabelNet(model, trusted, warmup_steps=1, steering="lookahead"),
            "published": lambda: lt.SoftLabelBank.as_published(model, trusted, labels, warmup_steps=1),
            "textbook": lambda: TextbookMSLG(model, trusted, labels, classes),
            "forward": lambda: lt.ForwardCorrection(lt.uniform_matrix(classes, 0.3)),
            "reweight": lambda: lt.ImportanceReweight(lt.uniform_matrix(classes, 0.3)),
            "revision": lambda: lt.TRevision(lt.uniform_matrix(classes, 0.3)),
        }[method]()

    def train(self, steps: int) -> None:
        """Returns once the device has finished."""
        for index in torch.randint(len(self.y), (steps, self.batch), device=DEVICE):
            inputs = self.x.index_select(0, index % len(self.x))
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                loss = self.criterion(self.model(inputs), self.y[index], inputs=inputs, index=index)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        loss.item()

    def state_bytes(self) -> int:
        state = self.criterion.state_dict() if isinstance(self.criterion, nn.Module) else {}
        return sum(value.nbytes for value in state.values())
