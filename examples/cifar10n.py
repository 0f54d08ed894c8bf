"""CIFAR-10 with the worst of CIFAR-10N's crowd labels (40% wrong), augmentation and 1,000 trusted rows."""

from common import arguments, conv_net, cross_entropy, report, train
from sources import CIFAR_CLASSES, cifar10, cifar10n
from torch.utils.data import TensorDataset

from labelnoise_toolkit import SoftLabelBank

args = arguments(__doc__, rows=20_000, epochs=16)
images, truth, noisy = (column[: args.rows + 1000] for column in (*cifar10(args.data, True), cifar10n(args.data)))
test = cifar10(args.data, train=False)
trusted = TensorDataset(images[:1000], truth[:1000], noisy[:1000])
x, y = images[1000:], noisy[1000:]

report("plain training", train(conv_net(x, args.seed), cross_entropy, x, y, args.epochs, augment=True), *test)

model = conv_net(x, args.seed)
criterion = SoftLabelBank(model, trusted, y)
report("SoftLabelBank", train(model, criterion, x, y, args.epochs, augment=True), *test)
print(criterion.suspects(classes=CIFAR_CLASSES))
