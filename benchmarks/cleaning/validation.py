"""Choose among the epochs of plain training, and report their accuracy, on validation rows with noisy labels."""

import numpy as np
from sklearn.metrics import confusion_matrix

import labelnoise_toolkit as lt

from ..runner import Workplace
from .tasks import NOISY, Table, accuracy, epochs_of, load, network, probs_of

_VERIFIED, _DRAWS = 100, 10


def measure(name: str, place: Workplace, seed: int) -> dict[str, float]:
    """The trusted rows, with their first labels, are the validation set. ``T`` is the training rows' true one."""
    task, rng = load(name, place, seed), np.random.default_rng(seed)
    model, rows, predictions, on_test = network(task, seed), task.trusted, [], []
    for _ in epochs_of(model, task.train):
        predictions.append(probs_of(model, rows).argmax(1).numpy())
        on_test.append(accuracy(model, task.test))
    T, true = confusion_matrix(task.truth, task.train.y, normalize="true"), rows.y.numpy()
    samples = [{row: true[row] for row in rng.choice(len(rows), _VERIFIED, replace=False)} for _ in range(_DRAWS)]
    by_matrix = np.array([[lt.estimate_accuracy(p, rows.given, T=T) for p in predictions]])
    by_sample = np.array([[lt.estimate_accuracy(p, rows.given, trusted=s) for p in predictions] for s in samples])
    estimates = {"noisy": by_matrix[..., 3], "`T`": by_matrix[..., 0], "verified": by_sample[..., 0]}
    actual, lost = (np.array(predictions) == true).mean(1), max(on_test) - np.array(on_test)
    figures = {f"Lost: {way}": lost[values.argmax(1)].mean() for way, values in estimates.items()}
    figures |= {f"Error: {way}": 100 * abs(values - actual).mean() for way, values in estimates.items()}
    for way, found in {"`T`": by_matrix, "verified": by_sample}.items():
        figures[f"Covered: {way}"] = 100 * ((found[..., 1] <= actual) & (actual <= found[..., 2])).mean()
    return figures


TABLE = Table(NOISY[1:], measure)
