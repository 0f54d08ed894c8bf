"""Fashion-MNIST with 40% feature-dependent noise, a small conv net and 1,000 trusted rows."""

from common import arguments, conv_net, cross_entropy, report, train
from sources import FASHION_CLASSES, fashion_mnist
from torch.utils.data import TensorDataset

from labelnoise_toolkit import FeatureDependentNoiser, SoftLabelBank

args = arguments(__doc__, rows=15_000, epochs=8)
images, truth = (column[: args.rows + 1000] for column in fashion_mnist(args.data, train=True))
test = fashion_mnist(args.data, train=False)
noisy = FeatureDependentNoiser(0.4, random_state=args.seed).corrupt(truth, features=images)
trusted = TensorDataset(images[:1000], truth[:1000], noisy[:1000])
x, y = images[1000:], noisy[1000:]

report("plain training", train(conv_net(x, args.seed), cross_entropy, x, y, args.epochs), *test)

model = conv_net(x, args.seed)
criterion = SoftLabelBank(model, trusted, y)
report("SoftLabelBank", train(model, criterion, x, y, args.epochs), *test)
print(criterion.suspects(classes=FASHION_CLASSES))
