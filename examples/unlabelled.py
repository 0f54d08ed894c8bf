"""Fashion-MNIST where three rows in four have no label, and 40% of the rest are wrong."""

from common import arguments, conv_net, cross_entropy, report, train
from sources import FASHION_CLASSES, fashion_mnist
from torch.utils.data import TensorDataset

from labelnoise_toolkit import MetaLabelNet, UniformNoiser

args = arguments(__doc__, rows=15_000, epochs=8)
images, truth = (column[: args.rows + 500] for column in fashion_mnist(args.data, train=True))
test = fashion_mnist(args.data, train=False)
noisy = UniformNoiser(0.4, random_state=args.seed).corrupt(truth)
trusted = TensorDataset(images[:500], truth[:500], noisy[:500])
x, y, labelled = images[500:], noisy[500:].clone(), args.rows // 4
y[labelled:] = -100

plain = train(conv_net(x, args.seed), cross_entropy, x[:labelled], y[:labelled], args.epochs)
report("plain, on the labelled rows", plain, *test)

model = conv_net(x, args.seed)
criterion = MetaLabelNet(model, trusted)
report("MetaLabelNet, on all rows", train(model, criterion, x, y, args.epochs), *test)
print("labels for new images:", [FASHION_CLASSES[c] for c in criterion.soft_labels(test[0][:5]).argmax(1)])
