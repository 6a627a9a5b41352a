"""The native kernels, on NumPy arrays of any shape."""

from typing import Any

import ml_dtypes
import numpy as np

from jinfinity.program.adam import COEFFICIENTS

try:
    from jinfinity import _native
except ImportError:
    from jinfinity.optim import portable as _native  # type: ignore[no-redef]

_OF_THE_GRADIENT = [COEFFICIENTS.index(name) for name in ("first_gain", "gradient_scale")]


def adamw(
    weights: np.ndarray,
    moments: tuple[np.ndarray, ...],
    gradient: np.ndarray,
    coefficients: np.ndarray,
    copy: np.ndarray | None = None,
    unscale: Any = 1,
) -> None:
    """One step in place, on `gradient * unscale`. It also rounds the new weights into `copy`."""
    if unscale != 1:
        coefficients = coefficients.copy()
        coefficients[_OF_THE_GRADIENT] *= unscale
    w, m, v, g = map(_flat, (weights, *moments, gradient))
    _native.adamw(w, m, v, g, coefficients, copy=None if copy is None else _flat(copy))


def sum_of_squares(values: np.ndarray) -> float:
    return float(_native.sum_of_squares(_flat(np.ascontiguousarray(values)))[0])


def _flat(array: np.ndarray) -> np.ndarray:
    # The buffer protocol has no bfloat16.
    flat = array.reshape(-1)
    return flat.view(np.uint16) if flat.dtype == ml_dtypes.bfloat16 else flat
