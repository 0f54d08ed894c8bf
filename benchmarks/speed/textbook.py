"""MSLG as it is usually written with higher: the peer for the cost of a step."""

import higher
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import TensorDataset


class TextbookMSLG:
    def __init__(self, model: nn.Module, trusted: TensorDataset, labels: Tensor, classes: int) -> None:
        self.model, self.trusted = model, trusted
        self.label_logits = 10 * F.one_hot(labels, classes).float()

    def __call__(self, logits: Tensor, target: Tensor, inputs: Tensor, index: Tensor) -> Tensor:
        labels = self.label_logits[index].requires_grad_()
        x, y = self.trusted[torch.randperm(len(self.trusted))[: len(index)]][:2]
        sgd = torch.optim.SGD(self.model.parameters(), 0.5)
        with (
            sdpa_kernel(SDPBackend.MATH),
            torch.backends.cudnn.flags(enabled=not any(isinstance(m, nn.RNNBase) for m in self.model.modules())),
            higher.innerloop_ctx(self.model, sgd) as (twin, optimizer),
        ):
            optimizer.step(_reverse_kl(twin(inputs), labels))
            (gradient,) = torch.autograd.grad(F.cross_entropy(twin(x), y), labels)
        self.label_logits[index] = moved = labels.detach() - 4000 * gradient
        return -(logits.softmax(1) * moved.log_softmax(1)).mean()


def _reverse_kl(logits: Tensor, labels: Tensor) -> Tensor:
    return F.kl_div(labels.log_softmax(1), logits.log_softmax(1), log_target=True, reduction="none").mean()
