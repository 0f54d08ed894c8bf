"""Corrupt Fashion-MNIST's labels in five ways, with no training loop."""

import numpy as np
from common import arguments
from sources import FASHION_CLASSES, fashion_mnist

import labelnoise_toolkit as lt

args = arguments(__doc__, rows=5000, epochs=5)
images, codes = (column[: args.rows].numpy() for column in fashion_mnist(args.data, train=True))
labels = [FASHION_CLASSES[code] for code in codes]  # strings in a list; arrays, pandas and tensors work too

look_alikes = lt.class_map_matrix(FASHION_CLASSES, 0.3, {"shirt": "T-shirt", "coat": "pullover", "boot": "sneaker"})
ambiguous = lt.FeatureDependentNoiser(0.3, args.seed, epochs=args.epochs)
noisers = {
    "uniform": lt.UniformNoiser(0.3, args.seed),
    "pair flips": lt.ClassDependentNoiser(lt.pair_flip_matrix(10, 0.3), args.seed),
    "class map": lt.ClassDependentNoiser(look_alikes, args.seed, classes=FASHION_CLASSES),
    "locally concentrated": lt.LocallyConcentratedNoiser(0.3, args.seed),
    "feature-dependent": ambiguous,
}
for name, noiser in noisers.items():
    noisy = noiser.corrupt(labels, features=images)
    flips = noiser.transition_ * (1 - np.eye(10))
    source, target = noiser.classes_[list(np.unravel_index(flips.argmax(), flips.shape))]
    wrong = np.mean([new != old for new, old in zip(noisy, labels)])
    print(f"{name:>20}: {wrong:.1%} wrong; most often {source} to {target} ({flips.max():.0%})")
print(f"spread within classes: teacher {ambiguous.teacher_spread_:.1f}, student {ambiguous.spread_:.1f}")
