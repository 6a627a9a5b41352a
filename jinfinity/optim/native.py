"""The native kernels, on NumPy arrays of any shape."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from jinfinity.core.boxes import Shape
from jinfinity.memory.host import kernel_threads
from jinfinity.optim import portable
from jinfinity.optim.adam import COEFFICIENTS

try:
    from jinfinity import _native
except ImportError:
    _native = portable  # type: ignore[misc]

IS_COMPILED = _native is not portable
KERNEL_TYPES = (np.float32, np.float16, ml_dtypes.bfloat16)
_OF_THE_GRADIENT = [COEFFICIENTS.index(name) for name in ("first_gain", "gradient_scale")]


def adamw(
    weights: np.ndarray,
    moments: tuple[np.ndarray, ...],
    gradient: np.ndarray,
    coefficients: np.ndarray,
    copy: np.ndarray | None = None,
    unscale: float | np.float32 = 1,
) -> None:
    """Takes one AdamW step in place, on `gradient * unscale`. It also fills `copy`."""
    coefficients = _unscaled(coefficients, unscale)
    w, m, v, g = map(_flat, (weights, *moments, gradient))
    rounded = None if copy is None else _flat(copy)
    _native.adamw(w, m, v, g, coefficients, copy=rounded, threads=kernel_threads())


def compact_adamw(
    high: np.ndarray,
    low: np.ndarray,
    moments: Sequence[np.ndarray],
    gradient: np.ndarray,
    coefficients: np.ndarray,
    *,
    step: int,
    leaf: int,
    shape: Shape,
    corner: Sequence[int],
    unscale: float | np.float32 = 1,
) -> None:
    """`compact.adamw` in place, on contiguous arrays that have the box's shape."""
    first, second = map(_written, moments)
    _native.compact_adamw(
        _written(high),
        _written(low),
        first,
        second,
        _flat(gradient),
        _unscaled(coefficients, unscale),
        step=step,
        leaf=leaf,
        shape=shape,
        corner=corner,
        extents=high.shape,
        threads=kernel_threads(),
    )


def encode(high: np.ndarray, low: np.ndarray, weights: np.ndarray) -> None:
    """`compact.encode` into contiguous planes."""
    given = np.ascontiguousarray(weights, None if weights.dtype in KERNEL_TYPES else np.float32)
    _native.encode(_written(high), _written(low), _flat(given), threads=kernel_threads())


def decode(weights: np.ndarray, high: np.ndarray, low: np.ndarray) -> None:
    """`compact.decode` into contiguous float32 weights."""
    planes = (_flat(np.ascontiguousarray(plane)) for plane in (high, low))
    _native.decode(_written(weights), *planes, threads=kernel_threads())


def sum_of_squares(values: np.ndarray) -> float:
    flat = _flat(np.ascontiguousarray(values))
    return float(_native.sum_of_squares(flat, threads=kernel_threads())[0])


def copy(target: np.ndarray, source: np.ndarray) -> None:
    """Copies an array into a contiguous one of the same size and type."""
    into, given = target.reshape(-1).view(np.uint8), source.ravel().view(np.uint8)
    _native.copy(into, given, threads=kernel_threads())


def add(target: np.ndarray, source: np.ndarray) -> None:
    """Adds an array to a contiguous one of the same shape and type."""
    if target.dtype in KERNEL_TYPES:
        _native.add(_flat(target), _flat(np.ascontiguousarray(source)), threads=kernel_threads())
    else:
        portable.add(target, source)


def project(
    result: np.ndarray, x: np.ndarray, matrix: np.ndarray, *, is_transposed: bool = False
) -> None:
    """Sets `result` to `x @ matrix.T`, or `x @ matrix`. Use it only if `IS_COMPILED`."""
    arrays = _written(result), _flat(x), _flat(matrix)
    threads = kernel_threads()
    _native.project(*arrays, inputs=x.shape[-1], is_transposed=is_transposed, threads=threads)


def _unscaled(coefficients: np.ndarray, unscale: float | np.float32) -> np.ndarray:
    if unscale != 1:
        coefficients = coefficients.copy()
        coefficients[_OF_THE_GRADIENT] *= unscale
    return coefficients


def _written(array: np.ndarray) -> np.ndarray:
    if not array.flags.c_contiguous:
        raise ValueError("An array that a kernel writes in place must be contiguous.")
    return _flat(array)


def _flat(array: np.ndarray) -> np.ndarray:
    # The buffer protocol has no bfloat16.
    flat = array.reshape(-1)
    return flat.view(np.uint16) if flat.dtype == ml_dtypes.bfloat16 else flat
