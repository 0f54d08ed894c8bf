"""No trusted rows and an unknown matrix: estimate it, reweight with it, then revise it. On Fashion-MNIST."""

from common import arguments, conv_net, cross_entropy, report, train
from sources import fashion_mnist
from torch.utils.data import TensorDataset

import labelnoise_toolkit as lt

args = arguments(__doc__, rows=15_000, epochs=8)
x, truth = (column[: args.rows] for column in fashion_mnist(args.data, train=True))
test = fashion_mnist(args.data, train=False)
hidden = (lt.pair_flip_matrix(10, 0.5) + lt.uniform_matrix(10, 0.4)) / 2  # used only to make and score the noise
y = lt.ClassDependentNoiser(hidden, random_state=args.seed).corrupt(truth)

report("plain training", train(conv_net(x, args.seed), cross_entropy, x, y, args.epochs), *test)

model = train(conv_net(x, args.seed), cross_entropy, x, y, epochs=2)  # stopped before it memorises
T = lt.TransitionEstimator().fit(lt.predict_probs(model, TensorDataset(x)), y).transition_
print(f"error of the estimated matrix: {lt.transition_error(T, hidden):.3f}")

epochs = max((args.epochs - 2) // 2, 1)
report("then ImportanceReweight", train(model, lt.ImportanceReweight(T), x, y, epochs), *test)

revision = lt.TRevision(T)
report("then TRevision", train(model, revision, x, y, epochs, lr=2e-4), *test)  # a gentle last stage
print(f"error of the revised matrix: {lt.transition_error(revision.transition, hidden):.3f}")
