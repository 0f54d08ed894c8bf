"""Read Fashion-MNIST, CIFAR-10 and CIFAR-10N from a folder, downloading from the publisher what is not there."""

import gzip
import hashlib
import tarfile
import urllib.request
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

FASHION_CLASSES = ["T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
CIFAR_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
CIFAR_MEAN, CIFAR_STD = 0.47, 0.25
FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
FASHION_MD5 = {
    "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
}
CIFAR = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530"
CIFAR_N = "http://www.yliuu.com/web-cifarN/files/CIFAR-N-1.zip", "666bf3cff3a944c245f2b6f62af4b919"


def fetch(folder: Path, url: str, md5: str) -> Path:
    """The file of that name in the folder. A download is kept only if it has the publisher's checksum."""
    path = folder / url.rsplit("/", 1)[1]
    if not path.exists():
        print(f"Downloading {url}")
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                content = response.read()
        except OSError as error:
            raise SystemExit(f"{path} is missing and {url} failed ({error}). Put the file there yourself.") from error
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
            raise SystemExit(f"{url} does not have the checksum {md5}. Try again, or put the file at {path}.")
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".part")
        partial.write_bytes(content)
        partial.replace(path)
    return path


def fashion_mnist(folder: Path, train: bool) -> tuple[Tensor, Tensor]:
    """Standardised images of shape (1, 28, 28), and labels (Xiao et al. 2017)."""

    def read(kind: str, header: int) -> Tensor:
        name = f"{'train' if train else 't10k'}-{kind}-ubyte.gz"
        content = gzip.decompress(fetch(folder, FASHION_URL + name, FASHION_MD5[name]).read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    return (read("images-idx3", 16).view(-1, 1, 28, 28) / 255 - 0.286) / 0.353, read("labels-idx1", 8).long()


def cifar10(folder: Path, train: bool) -> tuple[Tensor, Tensor]:
    """Standardised images of shape (3, 32, 32), and labels (Krizhevsky 2009), from the binary version."""
    names = [f"data_batch_{number}" for number in range(1, 6)] if train else ["test_batch"]
    paths = [folder / "cifar-10-batches-bin" / f"{name}.bin" for name in names]
    if not all(path.exists() for path in paths):
        wanted = {path.name: path for path in paths}
        with tarfile.open(fetch(folder, *CIFAR)) as archive:
            paths[0].parent.mkdir(exist_ok=True)
            for member in archive:  # only known names are written, so the archive cannot choose where
                if (path := wanted.get(Path(member.name).name)) and (content := archive.extractfile(member)):
                    path.write_bytes(content.read())
    records = torch.from_numpy(np.concatenate([np.fromfile(path, np.uint8) for path in paths])).view(-1, 3073)
    return (records[:, 1:].reshape(-1, 3, 32, 32) / 255 - CIFAR_MEAN) / CIFAR_STD, records[:, 0].long()


def cifar10n(folder: Path, name: str = "worse_label") -> Tensor:
    """Labels that Mechanical Turk workers gave CIFAR-10's training images (Wei et al. 2022, CC BY-NC 4.0).

    Reads ``CIFAR-10_human.pt``, or the same arrays saved as ``cifar10n.npz``.
    """
    if (folder / "cifar10n.npz").exists():
        return torch.tensor(np.load(folder / "cifar10n.npz")[name]).long()
    path = folder / "CIFAR-10_human.pt"
    if not path.exists():
        with zipfile.ZipFile(fetch(folder, *CIFAR_N)) as archive:
            path.write_bytes(archive.read("CIFAR-N/CIFAR-10_human.pt"))
    # The file pickles numpy arrays; allowing just those keeps it from running code.
    rebuild: Any = np.empty(0).__reduce__()[0]
    allowed = [rebuild, (rebuild, "numpy.core.multiarray._reconstruct"), np.ndarray, np.dtype]
    with torch.serialization.safe_globals([*allowed, *(type(np.dtype(code)) for code in "bBhil")]):
        return torch.tensor(torch.load(path, weights_only=True)[name]).long()
