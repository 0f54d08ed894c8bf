"""The toolkit as a scikit-learn classifier, for text features, embeddings and tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from tqdm.auto import trange

from ._agreement import LEAST_ROWS, renumbered_corrections, warn
from ._alignment import Scored, has_index, line_up, read_trusted
from ._arrays import UNLABELLED, as_floats, as_labels, check_count, check_positive, encode
from ._blend import Blend
from ._confidence import Assessment, assess, hear, spans_the_ranking
from ._members import FOLDS, Linear, Networks, Recipe, Rows, consensus
from ._models import private_rng
from ._scaling import Standardiser
from .audit import suspects_table
from .transition.matrix import normalise_counts
from .votes import Votes

_FLOATS = [np.float64, np.float32]


class NoisyLabelClassifier(ClassifierMixin, BaseEstimator):
    """Logistic regression and small MLPs trained with `SoftLabelBank`, blended through a model of the label noise.

    Both are fitted in three folds, so the blend and the suspects rest on rows that they have not seen. A logistic
    regression of the cleaned labels joins them in predicting. Columns are standardised, and a sparse matrix stays
    sparse. Under 50 labelled rows it is plain logistic regression.

    Args:
        hidden_layer_sizes: The width of each hidden layer.
        epochs: Passes over the data; the first fifth are warm-up. Small data gets more, to reach 300 steps.
        batch_size: Rows in a step.
        lr: AdamW's starting learning rate, which falls to 0 on a cosine.
        class_weight: A mapping from class to weight, or ``"balanced"``. It weighs the true classes, by multiplying the
            predicted probabilities, so a rare class's wrong labels gain no weight.
        random_state: A seed or a numpy ``RandomState``.
        progress: Show a progress bar on a terminal.

    Attributes:
        classes_: The sorted labels.
        soft_labels_: The class probabilities of the training rows. A verified row has its verified label.
        transition_: The matrix that the soft labels imply: entry ``[i, j]`` is P(given label j | true class i).
        suspects_: The labelled training rows, most suspect first.
        annotators_: After a fit to `Votes`, as `SoftLabelBank.annotators` gives. Otherwise None.
    """

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] = (256, 128),
        *,
        epochs: int = 10,
        batch_size: int = 256,
        lr: float = 2e-3,
        class_weight: Mapping[Any, float] | str | None = None,
        random_state: Any = None,
        progress: bool = True,
    ) -> None:
        self.hidden_layer_sizes, self.epochs, self.batch_size = hidden_layer_sizes, epochs, batch_size
        self.lr, self.class_weight, self.random_state, self.progress = lr, class_weight, random_state, progress

    def fit(self, X: Any, y: Any, trusted: Any = None, sample_weight: Any = None) -> NoisyLabelClassifier:
        """Train on noisy labels.

        Args:
            X: Features, dense or sparse, in the order of the labels.
            y: The given labels, numbers or strings; -100 for none. Or `Votes`, whose consensus is learned first, and
                then serves as the given labels.
            trusted: The verified label of each row, and None, NaN or -100 where there is none. In that form it passes
                through ``Pipeline`` and ``GridSearchCV``. A pandas column is matched by its index, and a mapping goes
                from position to label.
            sample_weight: How much each row counts, relative to the others. A row of weight 0 is not trained on.
        """
        counts = check_count(self.epochs, "epochs", 1), check_count(self.batch_size, "batch_size", 1)
        recipe = Recipe(self.hidden_layer_sizes, *counts, check_positive(self.lr, "lr"))
        seed, annotators = check_random_state(self.random_state).randint(2**31 - 1), None
        if isinstance(y, Votes):
            checked = validate_data(self, X, y.majority, accept_sparse="csr", dtype=_FLOATS)[0]
            with private_rng(seed):
                y, annotators = consensus(Standardiser(checked)(checked), y, recipe)
        frame, column = X, y
        X, y = validate_data(self, X, None if y is None else _sortable(y), accept_sparse="csr", dtype=_FLOATS)
        check_classification_targets(y)
        verified, truth = read_trusted(trusted, column if has_index(column) else y, frame)
        weight = _read_weights(line_up(sample_weight, column, "sample_weight"), len(y))
        codes, classes = encode(np.concatenate([as_labels(y), truth]))
        given, true = codes[: len(y)], np.full(len(y), UNLABELLED)
        true[verified] = codes[len(y) :]
        best, used = np.where(true == UNLABELLED, given, true), np.flatnonzero(weight)
        if len(np.unique(best[used][best[used] != UNLABELLED])) < 2:
            raise ValueError("y holds 1 class, in the rows that count. A classifier needs two or more.")
        if len(verified) == len(y):
            raise ValueError("Every row is marked trusted, so no noise is left to learn. Put None where unverified.")
        class_weight = _read_class_weights(self.class_weight, classes)

        self.annotators_ = annotators
        used = np.random.default_rng(seed).permutation(used)
        fold = np.argsort(np.lexsort((best[used], true[used]))) % FOLDS  # dealt out class by class
        self.classes_, self._standardise = classes.astype(np.result_type(classes, y)), Standardiser(X[used])
        rows = Rows(self._standardise(X[used]), given[used], true[used], weight[used], fold, len(classes))
        with private_rng(seed):
            held_out = self._train(rows, best[used], recipe)
        sources = [np.empty((len(y), len(classes))) for _ in held_out]
        for probs, member, seen in zip(sources, self._members, held_out):
            probs[used] = seen
            if len(used) < len(y):
                probs[weight == 0] = member(self._standardise(X[weight == 0]))
        seen = sources[0] if self._blend is None else self._blend.noise.prior(sources[:2])
        warn(renumbered_corrections(true, Scored(seen, given, classes)))
        self._report(sources, given, true, weight)
        soft = self._judge(held_out, rows.given, rows.true)[0]  # rows of weight 0 have no say in it
        self._refit = self._linear.refitted(rows, soft)
        shares = np.average(soft, 0, rows.weight)
        self._class_weight = 1 / (shares + 1 / len(used)) if class_weight is None else class_weight
        return self

    def _train(self, rows: Rows, best: NDArray[Any], recipe: Recipe) -> list[NDArray[Any]]:
        """Fit the members and their blend. Return each member's held-out probabilities."""
        self._linear = Linear(rows, best)
        self._members: list[Linear | Networks] = [self._linear]
        self._blend: Blend | None = None
        if (labelled := rows.given != UNLABELLED).sum() >= LEAST_ROWS:
            folds = trange(FOLDS, desc="training", disable=None if self.progress else True, leave=False)
            self._members.append(Networks(rows, recipe, folds))
            self._blend = Blend([member.held_out for member in self._members], rows.given, rows.weight)
            doubt = 1 - self._members[0].held_out[np.arange(len(best)), rows.given.clip(0)]
            if spans_the_ranking(doubt * labelled, rows.true != UNLABELLED):
                self._members.append(Linear(rows, rows.true))
                self._blend.correct([member.held_out for member in self._members], rows.given, rows.true)
        return [vars(member).pop("held_out") for member in self._members]

    def _judge(
        self, sources: list[NDArray[Any]], given: NDArray[Any], true: NDArray[Any]
    ) -> tuple[NDArray[Any], Assessment]:
        """Every row's soft label, and the assessment of the labelled ones."""
        soft = sources[0] if self._blend is None else self._blend.prior(sources)
        rows, eye = np.flatnonzero(given != UNLABELLED), np.eye(len(self.classes_))
        prior, labels = soft[rows], given[rows]
        likelihood = 0.05 + 0.9 * eye[labels] if self._blend is None else self._blend.noise.likelihood(labels)
        found = assess(hear(prior, likelihood, prior, labels), labels, true[rows])
        wrong = found.wrong
        others = (prior * likelihood + 1e-300) * (1 - eye[labels])
        soft[rows] = wrong[:, None] * others / others.sum(1, keepdims=True) + (1 - wrong[:, None]) * eye[labels]
        soft[true != UNLABELLED] = eye[true[true != UNLABELLED]]
        return soft, found

    def _report(
        self, sources: list[NDArray[Any]], given: NDArray[Any], true: NDArray[Any], weight: NDArray[Any]
    ) -> None:
        self.soft_labels_, (suggested, wrong, interval) = self._judge(sources, given, true)
        rows = np.flatnonzero(given != UNLABELLED)
        labels, counts = given[rows], np.zeros((len(self.classes_),) * 2)
        np.add.at(counts, labels, self.soft_labels_[rows] * weight[rows, None])
        self.transition_ = normalise_counts(counts.T)
        self.suspects_ = suspects_table(
            rows, labels, suggested, 1 - wrong, self.classes_, true=true[rows], interval=interval
        )

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """The probability of each true class, in the order of ``classes_``."""
        check_is_fitted(self)
        x = self._standardise(validate_data(self, X, reset=False, accept_sparse="csr", dtype=_FLOATS))
        sources = [member(x) for member in self._members]
        probs, share = (sources[0], 0) if self._blend is None else (self._blend(sources), self._blend.refit_share)
        probs = ((1 - share) * probs + share * self._refit(x)) * self._class_weight + 1e-300
        return probs / probs.sum(1, keepdims=True)

    def predict(self, X: Any) -> NDArray[Any]:
        """The likeliest true class."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _sortable(y: Any) -> Any:
    """scikit-learn cannot sort names that have -100 among them."""
    array = np.asarray(y)
    return as_labels(y).astype(object) if array.dtype == object and any(isinstance(v, str) for v in array.flat) else y


def _read_weights(sample_weight: Any, rows: int) -> NDArray[np.float64]:
    """Scaled so that those above 0 average 1."""
    weight = np.ones(rows) if sample_weight is None else as_floats(sample_weight, "sample_weight").astype(np.float64)
    if weight.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weight.shape}. Pass one weight for each of the {rows} rows.")
    if not np.isfinite(weight).all() or weight.min() < 0 or not weight.any():
        raise ValueError("sample_weight must be finite and not negative, and the weights cannot all be zero.")
    return weight / weight[weight > 0].mean()


def _read_class_weights(class_weight: Any, classes: NDArray[Any]) -> NDArray[np.float64] | None:
    """None for "balanced", which waits for the true classes' shares."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        return None
    weights, names = {} if class_weight is None else class_weight, classes.tolist()
    if not isinstance(weights, Mapping):
        raise ValueError(f"class_weight must be 'balanced', or a mapping from class to weight, not {class_weight!r}.")
    if (strays := [key for key in weights if key not in names]) and not set(names) <= set(weights):
        raise ValueError(f"class_weight names {strays}, but the classes are {names[:10]}. Spell them as y does.")
    return np.array([check_positive(weights.get(name, 1), "A class_weight", zero=True) for name in names])
