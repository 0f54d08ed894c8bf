"""The models that the benchmarks train."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
lazy import timm

from .pretrained import PretrainedImages, PretrainedTexts
from .settings import Settings

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
type Shape = Sequence[int]


def mlp(shape: Shape, classes: int) -> nn.Module:
    hidden = nn.Linear(math.prod(shape), 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, classes))


def small_conv(shape: Shape, classes: int) -> nn.Module:
    """Three convolutions that shrink the image early, so that a CPU trains them in a minute."""
    layers: list[nn.Module] = [nn.Conv2d(shape[0], 32, 4, 2, 1, bias=False), nn.MaxPool2d(2), *_activation(32)]
    layers += [nn.Conv2d(32, 48, 3, padding=1, bias=False), nn.MaxPool2d(2), *_activation(48)]
    layers += [nn.Conv2d(48, 64, 3, padding=1, bias=False), *_activation(64), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(64 * (shape[1] // 8) ** 2, 128), nn.ReLU(), nn.Linear(128, classes))


def cpu_resnet(shape: Shape, classes: int, width: int = 32) -> nn.Module:
    """Seven convolutions. The first halves the image, so that one core can train on 50,000 rows."""
    layers: list[nn.Module] = [nn.Conv2d(shape[0], width, 4, 2, 1, bias=False), *_activation(width)]
    for before in (width, 2 * width):
        layers += [nn.Conv2d(before, 2 * before, 3, padding=1, bias=False), nn.MaxPool2d(2), *_activation(2 * before)]
        layers.append(Residual(2 * before, 2 * before))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, classes))


def thesis_cifar(shape: Shape, classes: int, widths: Sequence[int] = (64, 128, 196)) -> nn.Module:
    """The thesis's six convolutions and two fully connected layers."""
    layers: list[nn.Module] = []
    for before, after in pairwise([shape[0], *widths]):
        for convolution in (nn.Conv2d(before, after, 3, padding=1), nn.Conv2d(after, after, 3, padding=1)):
            nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
            layers += [convolution, *_activation(after)]
        layers.append(nn.MaxPool2d(2))
    hidden = nn.Linear(widths[-1] * (shape[1] // 8) ** 2, 256), nn.BatchNorm1d(256), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), *hidden, nn.Linear(256, classes))


def thesis_fashion(shape: Shape, classes: int) -> nn.Module:
    layers = nn.Conv2d(shape[0], 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    hidden = nn.Dropout(0.25), nn.Linear(64 * (shape[1] // 2 - 2) ** 2, 128), nn.ReLU(), nn.Dropout(0.5)
    return nn.Sequential(*layers, *hidden, nn.Linear(128, classes))


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        first = nn.Conv2d(before, after, 3, 1 if before == after else 2, 1, bias=False)
        second = nn.Conv2d(after, after, 3, padding=1, bias=False)
        self.body = nn.Sequential(first, *_activation(after), second, nn.BatchNorm2d(after))
        self.skip = nn.Sequential()
        if before != after:
            self.skip.extend([nn.Conv2d(before, after, 1, 2, bias=False), nn.BatchNorm2d(after)])

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu()


def resnet(shape: Shape, classes: int, width: int, stages: Sequence[int]) -> nn.Module:
    """A ResNet for small images: no stride or pooling in the stem."""
    widths = [width, *(width * 2**stage for stage, blocks in enumerate(stages) for _ in range(blocks))]
    stem = nn.Conv2d(shape[0], width, 3, padding=1, bias=False), *_activation(width)
    blocks = (Residual(before, after) for before, after in pairwise(widths))
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes))


def _activation(width: int) -> tuple[nn.Module, nn.Module]:
    return nn.BatchNorm2d(width), nn.ReLU(inplace=True)


MODELS: dict[str, Callable[[Shape, int], nn.Module]] = {
    **{function.__name__: function for function in (mlp, small_conv, cpu_resnet, thesis_cifar, thesis_fashion)},
    "cifar_resnet14": partial(resnet, width=16, stages=(2, 2, 2)),
    "cifar_resnet34": partial(resnet, width=64, stages=(3, 4, 6, 3)),
}


def build(settings: Settings, shape: Shape, classes: int) -> nn.Module:
    """One of `MODELS`, a Hugging Face model as ``owner/name``, or any of timm's."""
    if settings.model in MODELS:
        model = MODELS[settings.model](shape, classes)
    elif settings.dataset == "texts":
        model = PretrainedTexts(settings.model, classes)
    elif "/" in settings.model:
        model = PretrainedImages(settings.model, classes, settings.size)
    else:
        if not timm.is_model(settings.model):
            raise ValueError(f"There is no model {settings.model!r}. Name one of timm's or of {list(MODELS)}.")
        model = timm.create_model(settings.model, settings.pretrained, num_classes=classes, in_chans=shape[0])
    if settings.weights:
        saved, own = torch.load(settings.weights, "cpu", weights_only=True), model.state_dict()
        fitting = {key: value for key, value in saved.items() if key in own and value.shape == own[key].shape}
        if len(fitting) < len(own) / 2:
            raise ValueError(f"{settings.weights} does not fit {settings.model}. Pass that model's state dict.")
        model.load_state_dict(fitting, strict=False)
    return model.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
