"""A preset is one table: a column for each task, a row for each method. Runs go column by column."""

from dataclasses import dataclass, field, replace

from .methods import METHODS
from .settings import Settings

EVERY = tuple(name for name in METHODS if name != "bank_votes")
NO_CEILING = tuple(name for name in EVERY if name != "ceiling")
SIMPLE = ("plain", "cleanlab", "elr", "bank_untrusted", "early_fine_tune", "fine_tune", "bank", "net")
FEW = ("plain", "elr", "bank_untrusted", "fine_tune", "bank")
MATRIX = ("plain", "forward", "reweight", "revision", "bank_untrusted")
_BANK_VARIANTS = ("bank_augmented", "bank_augmented_two_views", "bank_lookahead")


@dataclass(frozen=True)
class Preset:
    about: str
    columns: dict[str, Settings]
    methods: tuple[str, ...]
    seeds: int = 1
    published: dict[str, tuple[float | None, ...]] = field(default_factory=dict)
    axis: str = ""  # a study is drawn as lines along this, where other presets get bars; "epoch" draws label drift


def _noises(base: Settings, *names: str) -> dict[str, Settings]:
    return {name: replace(base, noise=name) for name in names}


def _three_classes(base: Settings) -> dict[str, Settings]:
    """They train on four fifths of the rows."""
    return {
        "fashion0.5": replace(base, dataset="fashion3", noise="flip50", rows=14_400),
        "fashion0.6": replace(base, dataset="fashion3", noise="flip60", rows=14_400),
        "cifar0.6": replace(base, dataset="cifar3", noise="flip60", rows=12_000),
    }


_MLP = Settings("fashion", "mlp", 24, 0.03, rows=20_000)
_SMALL = Settings("cifar10", "small_conv", 18, 0.05, rows=10_000, weight_decay=5e-4, flips=(3,), shift=2, mlnt_sets=1)
_SMALL_FEATURE = replace(_SMALL, noise="feature40")
_THESIS = replace(
    Settings("cifar10", "thesis_cifar", 120, 0.01, trusted=2000, test=5000, cuts=(1 / 3, 2 / 3), flips=(2, 3), shift=4),
    published_warmup=44 / 120,
)
_CROWD = Settings(
    "cifar10n", "cifar_resnet34", 100, 0.1, rows=49_000, weight_decay=5e-4, cuts=(0.5,), flips=(3,), shift=4
)
_WEB = Settings("", "resnet50.tv_in1k", 10, 1e-3, size=224, resize=256, pretrained=True, batch=32, cuts=(0.5,))
_WEBVISION = Settings("webvision", "inception_resnet_v2", 100, 1e-3, size=299, resize=320, batch=16, cuts=(0.5,))
_RETINA = replace(_WEB, dataset="votes", epochs=30, trusted=200, test=300, batch=16, cuts=(1 / 3, 2 / 3), flips=(3,))
_FROZEN = Settings(
    "cifar10n", "mlp", 16, 1e-3, rows=10_000, encoder="facebook/dinov2-small", size=84, optimizer="adamw"
)
_CPU = replace(
    Settings("cifar10", "cpu_resnet", 30, 0.1, "feature40", trusted=2000, weight_decay=5e-4, flips=(3,), shift=3),
    cosine=True,
    bfloat16=True,
)
_TUNED = Settings("", "", 5, 5e-4, optimizer="adamw", weight_decay=0.01, cosine=True)
_TUNED_IMAGES = replace(
    _TUNED,
    dataset="cifar10",
    model="microsoft/resnet-18",
    rows=4000,
    trusted=300,
    size=64,
    bfloat16=True,
    batch=64,
    flips=(3,),
    shift=3,
)
_TUNED_TEXTS = replace(
    _TUNED,
    dataset="texts",
    model="google/bert_uncased_L-2_H-128_A-2",
    tokenizer="google-bert/bert-base-uncased",
    rows=6000,
    trusted=200,
    size=40,
    batch=32,
)
_DIAZ_STEELE: dict[str, tuple[float | None, ...]] = {
    "Plain training": (91.8, 82.3, 56.7),
    "Reweighting": (90.5, 86.0, 60.0),
    "T-Revision": (92.9, 86.6, 56.7),
}

PRESETS = {
    "light": Preset(
        "Clean and lightly noisy labels: a small MLP on 20,000 Fashion-MNIST rows.",
        {"clean": _MLP} | _noises(_MLP, "uniform10", "uniform20"),
        SIMPLE,
        seeds=3,
    ),
    "pretrained-images": Preset(
        "ImageNet's ResNet-18, fine-tuned for five epochs on 4,000 CIFAR-10 rows with clean labels or CIFAR-10N's.",
        {"clean": _TUNED_IMAGES, "cifar10n": replace(_TUNED_IMAGES, dataset="cifar10n")},
        FEW,
        seeds=3,
    ),
    "pretrained-texts": Preset(
        "A two-layer BERT, fine-tuned for five epochs on 6,000 texts, such as NoisyAG-News's.",
        {"texts": _TUNED_TEXTS},
        (*FEW, "ceiling"),
        seeds=3,
    ),
    "mlp": Preset(
        "A small MLP on 20,000 Fashion-MNIST rows, and on frozen DINOv2 features of 10,000 CIFAR-10N rows.",
        _noises(_MLP, "uniform40", "uniform80", "feature40") | {"cifar10n": _FROZEN},
        (*SIMPLE, "bank_lookahead", "net_lookahead"),
        seeds=3,
    ),
    "cifar10-small": Preset(
        "Scaled down: CIFAR-10 from pixels, with 10,000 rows, three convolutions and 18 epochs.",
        _noises(_SMALL, "uniform40", "feature40", "feature60") | {"cifar10n": replace(_SMALL, dataset="cifar10n")},
        EVERY,
    ),
    "cifar10-cpu": Preset(
        "The thesis's headline task, on all 50,000 rows and 2,000 trusted ones, with a net that one core can train.",
        {"feature40": _CPU},
        ("plain", "early_fine_tune", "fine_tune", "bank", *_BANK_VARIANTS, "ceiling"),
        published={"Plain training": (71.9,), "MSLG": (77.6,), "MetaLabelNet": (80.4,)},
    ),
    "cifar10n-cpu": Preset(
        "CIFAR-10N's worst labels, on all 50,000 rows and no trusted ones, with a net that one core can train.",
        {"cifar10n": replace(_CPU, dataset="cifar10n", noise="real", trusted=0)},
        ("plain", "elr", "bank_untrusted", "bank_two_views", "ceiling"),
    ),
    "trusted-size": Preset(
        "Scaled down: accuracy against the number of trusted rows, on cifar10-small's feature40 task.",
        {str(count): replace(_SMALL_FEATURE, trusted=count) for count in (100, 300, 1000, 2000)},
        ("plain", "early_fine_tune", "fine_tune", "bank", "net"),
        axis="trusted rows",
    ),
    "unlabelled-share": Preset(
        "Scaled down: accuracy against the share of rows without a label, on cifar10-small's feature40 at lr 0.01.",
        # With 13 labels in a batch, that task's own rate kills most hidden units, in plain training too.
        {f"{share}%": replace(_SMALL_FEATURE, lr=0.01, unlabelled=share / 100) for share in (0, 50, 75, 90)},
        ("plain", "fine_tune", "net"),
        axis="unlabelled rows",
    ),
    "label-stability": Preset(
        "Scaled down: how far soft labels move in an epoch, on cifar10-small's feature40 task.",
        {"feature40": _SMALL_FEATURE},
        ("bank_published", "net_published", "bank", "net"),
        axis="epoch",
    ),
    "diaz-steele-small": Preset(
        "Scaled down: Diaz and Steele's tasks on three convolutions. Classes and noise are a reconstruction.",
        _three_classes(replace(_SMALL, epochs=8, lr=0.02, trusted=0)),
        MATRIX,
        seeds=5,
        published=_DIAZ_STEELE,
    ),
    "diaz-steele": Preset(
        "Diaz and Steele's three-class tasks on their 14-layer ResNet. Classes and noise are a reconstruction.",
        _three_classes(Settings("", "cifar_resnet14", 60, 1e-3, trusted=0, optimizer="adam", batch=100, cuts=())),
        MATRIX,
        seeds=10,
        published=_DIAZ_STEELE,
    ),
    "cifar10": Preset(
        "The thesis's CIFAR-10 experiment: its eight-layer net, 120 epochs, and 2,000 trusted rows from the test set.",
        _noises(_THESIS, "feature40")
        | {"uniform80": replace(_THESIS, noise="uniform80", beta=400.0)}
        | _noises(_THESIS, "feature20", "feature60", "feature80", "uniform20", "uniform40")
        | {"uniform60": replace(_THESIS, noise="uniform60", beta=2000.0)},
        EVERY,
        seeds=4,
        published={
            "Plain training": (71.9, 38.2, 81.8, 69.8, 23.2, 82.6, 76.3, 65.9),
            "GCE": (72.4, 42.5, 81.4, 66.6, None, 85.0, 81.7, 74.6),
            "MSLG": (77.6, 52.4, 82.2, 73.1, 57.3, 83.0, 78.3, 71.3),
            "MetaLabelNet": (80.4, 50.0, 83.0, 78.4, 76.6, 83.4, 79.0, 70.6),
        },
    ),
    "cifar10n": Preset(
        "CIFAR-10N's worst labels on a ResNet-34, for 100 epochs. 1,000 training rows are verified and trusted.",
        {"cifar10n": _CROWD},
        EVERY,
        published={"Plain training, reproduced by others": (83.9,), "ELR, reproduced by others": (87.9,)},
    ),
    "cifar10-key": Preset(
        "The most telling cells of cifar10 and cifar10n, for when GPU time is short.",
        _noises(_THESIS, "feature40")
        | {"uniform80": replace(_THESIS, noise="uniform80", beta=400.0), "cifar10n": _CROWD},
        ("plain", "elr", "fine_tune", "bank", "net"),
    ),
    "fashion": Preset(
        "Fashion-MNIST on the two-convolution net in the thesis's code. The thesis reports no such experiment.",
        _noises(
            Settings("fashion", "thesis_fashion", 20, 0.01, trusted=2000, batch=32, cuts=(), published_warmup=0.05),
            "feature40",
            "uniform40",
        ),
        EVERY,
    ),
    "clothing1m": Preset(
        "Clothing1M on a pretrained ResNet-50, for 10 epochs.",
        {"clothing1m": replace(_WEB, dataset="clothing1m", trusted=0, published_warmup=0.1, alpha=0.1, beta=100.0)},
        NO_CEILING,
        published={"MSLG": (76.0,), "MetaLabelNet": (77.9,)},
    ),
    "food101n": Preset(
        "Food-101N on a pretrained ResNet-50, for 10 epochs.",
        {"food101n": replace(_WEB, dataset="food101n", trusted=15_000, published_warmup=0.1, beta=1500.0)},
        NO_CEILING,
        published={"MSLG": (79.1,), "MetaLabelNet": (80.2,)},
    ),
    "webvision": Preset(
        "WebVision's 50-class subset on Inception-ResNet-v2, for 100 epochs.",
        {"webvision": replace(_WEBVISION, flips=(3,), published_warmup=0.44)},
        NO_CEILING,
        published={"MSLG": (65.5,), "MetaLabelNet": (67.1,)},
    ),
    "votes": Preset(
        "The thesis's retina protocol, for your own images and votes. Add --set weights=FILE for other pretraining.",
        {"votes": replace(_RETINA, published_warmup=1 / 3, net_lr=1e-4, net_decay=1e-5)},
        (*NO_CEILING, "bank_votes"),
    ),
}
