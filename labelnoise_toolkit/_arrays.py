"""Turn the arrays that users hold into checked numpy arrays. Nothing here imports torch."""

from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

UNLABELLED = -100
"""The target of a row that has no label, as in torch's own losses."""


def is_tensor(values: Any) -> bool:
    return hasattr(values, "detach") and hasattr(values, "cpu")


def to_numpy(values: Any) -> NDArray[Any]:
    if is_tensor(values):
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() and values.element_size() < 4 else values).numpy()
    return values.toarray() if hasattr(values, "toarray") else np.asarray(values)


def is_sparse(values: Any) -> bool:
    return hasattr(values, "tocsr")


def is_labelled(labels: NDArray[Any]) -> NDArray[np.bool_]:
    """-100 marks a row with no label, among names as well as numbers."""
    if labels.dtype.kind not in "ifU":
        return np.ones(len(labels), bool)
    return labels != (str(UNLABELLED) if labels.dtype.kind == "U" else UNLABELLED)


def as_labels(labels: Any, name: str = "labels") -> NDArray[Any]:
    """One label a row, of any type, none missing."""
    several = (
        f"{name} has several labels a row. Multi-label data is not supported. If they are annotators' votes, pass "
        "Votes(matrix) to SoftLabelBank, and Votes(matrix).majority elsewhere."
    )
    try:
        array = to_numpy(labels)
    except ValueError as error:
        raise ValueError(several) from error
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 2 and array.size and not (array.dtype.kind in "biuf" and np.allclose(array.sum(1), 1, atol=0.02)):
        raise ValueError(several)
    if array.ndim != 1:
        raise ValueError(f"{name} must hold one label a row, but has shape {array.shape}. For one-hot rows use argmax.")
    if not len(array):
        raise ValueError(f"{name} is empty. Pass at least one row.")
    if array.dtype.kind == "U" and not isinstance(labels, np.ndarray):
        array = np.asarray(labels, dtype=object).reshape(-1)  # numpy would print a NaN or a number as text
    if array.dtype.kind == "O":
        kinds = set(map(type, array))
        if any(issubclass(kind, list | tuple | set | np.ndarray) for kind in kinds):
            raise ValueError(several)
        if any(map(is_tensor, kinds)):
            return as_labels([label.item() if is_tensor(label) else label for label in array], name)
        if all(issubclass(kind, str) for kind in kinds):
            return array.astype(str)
        if not all(issubclass(kind, Real | np.bool_) for kind in kinds):
            if all(isinstance(label, str) or (isinstance(label, Real) and label == UNLABELLED) for label in array):
                return np.array([label if isinstance(label, str) else str(UNLABELLED) for label in array])
            found = sorted(kind.__name__ for kind in kinds)
            raise ValueError(f"{name} has missing or mixed values ({found}). Use one type, and -100 for no label.")
        array = np.array(array.tolist())
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == array.round())).all():
        raise ValueError(f"{name} has missing or fractional values. Pass class labels, and -100 for no label.")
    return array


def encode(labels: NDArray[Any], classes: Any = None, count: int | None = None) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return each label's column number, and the class of each column.

    Without ``classes``, numbers are their own columns when the column ``count`` is known, and anything else is sorted.
    An unlabelled row keeps the number -100.
    """
    if not (labelled := is_labelled(labels)).all():
        if not labelled.any():
            raise ValueError("No row has a label: all are -100. Pass the given labels.")
        codes = np.full(len(labels), UNLABELLED)
        codes[labelled], names = encode(labels[labelled], classes, count)
        return codes, names
    numbers = classes is None and labels.dtype.kind in "biuf"
    if numbers and count is not None and not (labels.min() < 0 and len(np.unique(labels)) == count):
        if labels.min() < 0 or labels.max() >= count:
            raise ValueError(
                f"Labels run from {labels.min()} to {labels.max()}, but {count} classes allow 0 to {count - 1}. "
                "Number them from 0, or pass classes= with the label of each column. If a fold lacked a class, "
                "add its column."
            )
        return labels.astype(np.int64, copy=False), np.arange(count)
    if classes is None:
        if labels.dtype.kind in "iu" and labels.min() >= 0 and (top := int(labels.max())) < len(labels):
            codes = labels.astype(np.int64, copy=False)
            present = np.bincount(codes[: 2**16], minlength=top + 1) > 0  # the first rows mostly show every class
            if not present.all():
                present = np.bincount(codes) > 0
                codes = (present.cumsum() - 1)[codes]
            names = np.flatnonzero(present).astype(labels.dtype)
        else:
            names, codes = np.unique(labels, return_inverse=True)
    else:
        names = as_labels(classes, "classes")
        if len(np.unique(names)) != len(names):
            raise ValueError("classes names a class twice. List each once, in column order.")
        unknown = ~np.isin(labels, names)
        if unknown.any():
            raise ValueError(f"The label {labels[unknown][0].item()!r} is not in classes. List every class there.")
        order = np.argsort(names)
        codes = order[np.searchsorted(names, labels, sorter=order)]
    if count is not None and len(names) != count:
        raise ValueError(f"Found {len(names)} classes for {count} columns. Pass classes= with each column's label.")
    return codes, names


def as_floats(values: Any, name: str) -> NDArray[Any]:
    try:
        array = to_numpy(values)
        return array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of numbers. Encode text and fill gaps first.") from error


def as_probs(probs: Any, rows: int) -> NDArray[Any]:
    array = as_floats(probs, "probs")
    if array.ndim != 2 or len(array) != rows or array.shape[1] < 2:
        raise ValueError(f"probs has shape {array.shape}. Pass {rows} rows, one a label, with a column for each class.")
    sums = np.einsum("ij->i", array)
    if not np.isfinite(sums).all():
        raise ValueError(f"probs has a NaN or infinity in row {np.argmin(np.isfinite(sums))}. Fix or drop such rows.")
    if (least := array.min()) < -1e-6 or np.abs(sums - 1).max() > 0.02:  # wide enough for bfloat16
        raise ValueError("The rows of probs must be non-negative and sum to 1. If they are logits, apply softmax.")
    return array.clip(0) if least < 0 else array


def as_square(values: Any, name: str) -> NDArray[np.float64]:
    """A copy of a matrix of classes by classes. A frame's columns are put in the order of its rows."""
    if hasattr(values, "iloc") and values.ndim == 2 and values.index.is_unique:
        rows, columns = ([str(label) for label in axis] for axis in (values.index, values.columns))
        if sorted(rows) == sorted(columns):
            order = np.argsort(values.index) if values.index.dtype.kind in "iu" else np.arange(len(rows))
            values = values.iloc[order, [columns.index(rows[row]) for row in order]]
    matrix = as_floats(values, name).astype(np.float64)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or len(matrix) < 2:
        raise ValueError(f"{name} has shape {matrix.shape}. Pass a square matrix, with a row for each class.")
    return matrix


def as_features(features: Any, rows: int | None = None, *, sparse: bool = False) -> Any:
    """A finite matrix; images are flattened. With ``sparse``, a sparse matrix stays so."""
    if sparse and is_sparse(features):
        array = features.tocsr().astype(np.result_type(features.dtype, np.float32), copy=False)
    else:
        array = as_floats(features, "features")
    if array.ndim == 0 or not array.shape[0] or rows not in (None, array.shape[0]):
        raise ValueError(f"features has shape {array.shape}. Pass {rows or 'some'} rows, one for each label.")
    if not np.isfinite(array.data if is_sparse(array) else array).all():
        raise ValueError("features has a NaN or infinity. Impute or drop those rows.")
    return array if is_sparse(array) else array.reshape(len(array), -1)


def check_fraction(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number from 0 to 1, such as 0.4, not {value!r}.")
    fraction = float(str(value)) if isinstance(value, np.floating) else float(value)
    if not 0 <= fraction <= 1:
        hint = f" For {fraction:g}% pass {fraction / 100:g}." if 1 < fraction <= 100 else ""
        raise ValueError(f"{name} must be a fraction from 0 to 1, not {value}.{hint}")
    return fraction


def check_count(value: Any, name: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}. Use int() or // to get one.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def check_positive(value: Any, name: str, *, zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 <= float(value) < np.inf or (value == 0 and not zero):
        raise ValueError(f"{name} must be finite and {'not negative' if zero else 'above 0'}, not {value}.")
    return float(value)
