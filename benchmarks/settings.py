"""Everything that decides a run's result."""

import json
import zlib
from dataclasses import asdict, dataclass, fields, replace
from typing import Any


@dataclass(frozen=True)
class Settings:
    dataset: str
    model: str
    epochs: int
    lr: float
    noise: str = "real"  # the dataset's own labels, or such as uniform40, feature60, pair40, flip50
    rows: int = 0  # training rows; 0 for all, as in the papers
    trusted: int = 1000
    test: int = 0  # test rows, where they are drawn from the same rows as the trusted ones; 0 for all that are left
    unlabelled: float = 0.0  # the share of training labels that is removed
    encoder: str = ""  # a Hugging Face vision model whose frozen features replace the pixels
    size: int = 0  # the side that images from files, or for a Hugging Face model, are brought to; a text's tokens
    tokenizer: str = ""  # a Hugging Face name, if not the model's
    resize: int = 0  # the side that files are resized to before their centre is cropped
    pretrained: bool = False
    weights: str = ""  # a state dict to start from, less any layer of another shape
    optimizer: str = "sgd"
    bfloat16: bool = False  # autocast on a CPU too, if it has bfloat16 instructions
    batch: int = 128
    weight_decay: float = 1e-4
    cuts: tuple[float, ...] = (1 / 2, 5 / 6)  # the shares of training after which lr falls tenfold
    cosine: bool = False  # in place of the cuts, lr climbs for a twentieth of training and falls on a cosine
    flips: tuple[int, ...] = ()  # the image axes to flip at random: 3 is left to right, 2 is upside down
    shift: int = 0
    published_warmup: float = 0.5  # as a share of training; the default criteria always get a quarter
    alpha: float = 0.5  # alpha and beta of MSLG as published
    beta: float = 4000.0
    net_decay: float = 1e-4  # the Adam of MetaLabelNet as published
    net_lr: float = 1e-3
    mlnt_sets: int = 10

    def changed(self, assignments: list[str]) -> Settings:
        """A copy with each ``name=value`` applied. A tuple's items are separated by commas."""
        changes: dict[str, Any] = {}
        for name, _, text in (assignment.partition("=") for assignment in assignments):
            if name not in asdict(self):
                raise ValueError(f"There is no setting {name!r}. Choose from {[field.name for field in fields(self)]}.")
            kind = type(getattr(self, name))
            try:
                value = text if kind is str else json.loads(f"[{text}]" if kind is tuple else text.lower())
                changes[name] = kind(value)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{name} takes a {kind.__name__}, not {text!r}.") from error
        return replace(self, **changes)

    def chosen(self) -> dict[str, Any]:
        """The settings that are not at their default, so that adding a setting leaves old records valid."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


@dataclass(frozen=True)
class Run:
    settings: Settings
    method: str
    seed: int

    def __str__(self) -> str:
        return f"{self.settings.dataset} {self.settings.noise} {self.method} seed {self.seed}"

    @property
    def key(self) -> str:
        return digest(self.settings.chosen(), self.method, self.seed)


def digest(*parts: Any) -> str:
    return f"{zlib.crc32(json.dumps(parts, sort_keys=True).encode()):08x}"
