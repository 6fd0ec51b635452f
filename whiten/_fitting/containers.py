"""Tensors from whatever holds a user's data. What a container says of its values is honoured or refused.

Some messages are worded as scikit-learn's estimator checks require.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core import checks

Labels = tuple[str | int, ...]  # of a data frame's columns; empty for other containers
_NO_NUMBERS = str, bytes, np.datetime64, np.timedelta64  # though NumPy would convert them


def is_batch(x: Any) -> bool:
    """Whether x is one array, or a list of its rows, and not a collection of batches."""
    if isinstance(x, list | tuple) and x:
        first = x[0]
        if isinstance(first, list | tuple):  # a row, unless it is a table or a (batch, target) pair
            return not any(isinstance(v, list | tuple) or getattr(v, "ndim", False) for v in first[:1])
        return np.isscalar(first) or getattr(first, "ndim", 2) < 2
    return hasattr(x, "__array__") or hasattr(x, "toarray")


def batches_of(data: Any) -> Iterator[Any]:
    """Of a loader's (input, target) pairs, only the inputs count."""
    if is_batch(data):
        yield data
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping):
        for batch in data:
            is_pair = isinstance(batch, tuple | list) and batch and not is_batch(batch)
            yield batch[0] if is_pair else batch
    else:
        raise TypeError(f"fit takes a tensor, an array or an iterable of batches, got {type(data).__name__}")


def unwrap(x: Any) -> Tensor | np.ndarray:
    """A tensor, or a plain array of real numbers. It shares the memory of x if it can."""
    if isinstance(x, Tensor):  # first, since older compilers cannot trace the unions below
        return x
    if isinstance(x, list | tuple) and x and isinstance(x[0], Tensor):
        return torch.stack(list(x))
    if isinstance(x, list | tuple) and x and hasattr(x[0], "iloc"):
        raise TypeError(
            "input is a list of pandas rows; make a data frame of them, which aligns their labels"
        )
    if hasattr(x, "toarray"):
        raise TypeError("sparse input is not supported, since its whitening is dense; call toarray()")
    if not is_batch(x):
        raise TypeError(f"input must be a tensor or an array, got {type(x).__name__}")
    if hasattr(x, "iloc"):  # pandas
        dtypes = {own if own.kind in "fcO" else np.promote_types(own, "f4") for own in _column_dtypes(x)}
        return unwrap(x.to_numpy(np.result_type(np.float16, *dtypes), na_value=np.nan))
    array = np.ma.asarray(x) if isinstance(x, list | tuple) else x
    if np.ma.is_masked(array):
        raise ValueError(
            "input has masked values; fill them, or leave their samples out with numpy.ma.compress_rows"
        )
    array = np.asarray(array)
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: input must hold real numbers, got {array.dtype}")
    if array.dtype.kind not in "fiubO":
        raise TypeError(f"input must hold real numbers, got an array of dtype {array.dtype}")
    if array.dtype.kind == "O" and any(isinstance(value, _NO_NUMBERS) for value in array.flat):
        raise TypeError("input must hold real numbers, but some of its objects are text or times")
    return array.astype(np.float64) if array.dtype.kind == "O" or array.itemsize > 8 else array


def _column_dtypes(frame: Any) -> list[np.dtype]:
    """The NumPy dtype that each column of a pandas object holds its numbers in."""
    dtypes = list(frame.dtypes) if frame.ndim == 2 else [frame.dtype]
    for label, dtype in zip(labels_of(frame), dtypes, strict=False):
        if dtype.kind not in "fiubc" and dtype != np.dtype(object):
            raise TypeError(f"input must hold real numbers, but its column {label!r} has dtype {dtype}")
    return [np.dtype(getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))) for dtype in dtypes]


def as_tensor(x: Tensor | np.ndarray) -> Tensor:
    """In floating point, and in the same memory if it can be. Integers keep their values."""
    if isinstance(x, np.ndarray):
        aligned = all(stride >= 0 and stride % x.itemsize == 0 for stride in x.strides)
        shareable = x.flags.writeable and x.dtype.isnative and aligned
        x = torch.from_numpy(x if shareable else x.astype(x.dtype.newbyteorder("=")))
    if x.is_floating_point() or x.is_complex():
        checks.floating("input", x)
        return x
    return x.to(torch.float32 if x.element_size() <= 2 else torch.float64)


def resolutions(x: Any, dtype: torch.dtype) -> list[float]:
    """The machine epsilon of each column of a data frame, or that of any other x, read as `dtype`."""
    if not hasattr(x, "iloc"):
        return [torch.finfo(dtype).eps]
    return [float(np.finfo(own if own.kind == "f" else np.float64).eps) for own in _column_dtypes(x)]


def labels_of(x: Any) -> Labels:
    """The names of the features: a data frame's columns, or the index of one of its rows."""
    is_row = hasattr(x, "iloc") and x.ndim == 1
    labels = x.index if is_row else getattr(x, "column_names", getattr(x, "columns", ()))
    return tuple(int(label) if isinstance(label, int | np.integer) else str(label) for label in labels)


def are_names(labels: Sequence[Any]) -> bool:
    return len(labels) > 0 and all(isinstance(label, str) for label in labels)


def check_labels(given: Labels, fitted: Labels) -> None:
    """Names must be the same. Numbers, which pandas gives any table, must only not have changed places."""
    unseen, missing = set(given) - set(fitted), set(fitted) - set(given)
    if given == fitted or ((unseen or missing) and not (are_names(given) and are_names(fitted))):
        return
    lines = ["The feature names should match those that were passed during fit."]
    for labels, heading in ((unseen, "unseen at fit time"), (missing, "seen at fit time, yet now missing")):
        if labels:
            lines += [f"Feature names {heading}:", *(f"- {label}" for label in sorted(map(str, labels))[:5])]
    if len(lines) == 1:
        lines.append("Feature names must be in the same order as they were in fit.")
    raise ValueError("\n".join(lines) + "\n")


def check_width(shape: Sequence[int], axis: int, width: int | None) -> None:
    if width is not None and shape[axis] != width:
        raise ValueError(
            f"X has {shape[axis]} features, but Whitener is expecting {width} features as input "
            f"(on axis {axis} of shape {tuple(shape)})"
        )


def as_array(y: Tensor, x: Tensor) -> np.ndarray:
    """The result for an input that was no tensor. The host has the values, so a NaN is an error."""
    if not (y.sum().isfinite() or x.isfinite().all()):
        raise ValueError("input holds NaN or infinity")
    return y.numpy(force=True)


def as_mask(mask: Any, batch: Any, device: torch.device) -> Any:
    if hasattr(mask, "iloc") and hasattr(batch, "iloc") and not mask.index.equals(batch.index):
        raise ValueError("mask has another index than the data frame; reindex it")
    if np.ma.is_masked(mask):
        raise ValueError("mask has masked values of its own; fill them")
    is_array = hasattr(mask, "__array__") and not isinstance(mask, Tensor)
    return torch.tensor(np.asarray(mask).copy(), device=device) if is_array else mask
