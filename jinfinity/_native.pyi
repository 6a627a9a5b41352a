"""Host kernels for the optimizer, gradients, checksums and decoding, built from native/.

Arrays are one-dimensional, contiguous and never converted or copied; bfloat16 is passed as a
uint16 view. The kernels release the GIL and may be called from several threads at once.
`threads=0` uses every CPU that the caller may run on, and `instruction_set=None` the best one.
Neither changes a result, except in `project`. Float32 subnormals count as zero, as they do in XLA's
CPU backend.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

def adamw(
    weights: NDArray[np.float32],
    first: NDArray[np.float32],
    second: NDArray[np.float32],
    gradient: NDArray[np.float32 | np.float16 | np.uint16],
    coefficients: NDArray[np.float32],
    *,
    copy: NDArray[np.float16 | np.uint16] | None = None,
    threads: int = 0,
    instruction_set: str | None = None,
) -> None:
    """Takes one AdamW step, updating the weights `w` and the moments `m` and `v` in place.

    `coefficients` is `[first_decay, first_gain, second_decay, second_gain, gradient_scale,
    second_scale, eps_root, eps, step, decay]`, and each operation below rounds once, to float32:

        m = first_decay * m + first_gain * g
        s = gradient_scale * g
        v = second_decay * v + second_gain * (s * s)
        w = w + (step * (m / (sqrt(second_scale * v + eps_root) + eps)) + decay * w)

    `copy` receives the new weights, rounded to nearest even. The arrays must not overlap, except
    that `copy` may be the very memory of a half-precision `gradient`.
    """

def compact_adamw(
    high: NDArray[np.uint16],
    low: NDArray[np.int8],
    first: NDArray[np.uint16],
    second: NDArray[np.uint16],
    gradient: NDArray[np.float32 | np.float16 | np.uint16],
    coefficients: NDArray[np.float32],
    *,
    step: int,
    leaf: int,
    shape: Sequence[int],
    corner: Sequence[int],
    extents: Sequence[int],
    threads: int = 0,
    instruction_set: str | None = None,
) -> None:
    """Takes the step of `adamw` in place on compact state, as `optim.compact.adamw` defines it.

    The arrays hold, in row-major order, the box of `extents` at `corner` in a leaf of `shape`.
    """

def encode(
    high: NDArray[np.uint16],
    low: NDArray[np.int8],
    weights: NDArray[np.float32 | np.float16 | np.uint16],
    *,
    threads: int = 0,
    instruction_set: str | None = None,
) -> None:
    """Fills the two planes as `optim.compact.encode` defines them."""

def decode(
    weights: NDArray[np.float32],
    high: NDArray[np.uint16],
    low: NDArray[np.int8],
    *,
    threads: int = 0,
    instruction_set: str | None = None,
) -> None:
    """Fills `weights` as `optim.compact.decode` defines them."""

def sum_of_squares(
    values: NDArray[np.float32 | np.float16 | np.uint16],
    *,
    threads: int = 0,
    instruction_set: str | None = None,
) -> tuple[float, bool]:
    """Returns the sum of squares, and whether every value is finite.

    The sum is taken in float64, over fixed blocks in a fixed order.
    """

def add(
    target: NDArray[np.float32 | np.float16 | np.uint16],
    source: NDArray[np.float32 | np.float16 | np.uint16],
    *,
    threads: int = 0,
    instruction_set: str | None = None,
) -> None:
    """Adds `source`, of the same type, to `target`. Each sum is taken in float32 and rounded."""

def project(
    result: NDArray[np.float32],
    x: NDArray[np.float32],
    matrix: NDArray[np.float32 | np.float16 | np.uint16],
    *,
    inputs: int,
    is_transposed: bool = False,
    threads: int = 0,
    instruction_set: str | None = None,
) -> None:
    """Sets `result` to `x @ matrix.T`, or to `x @ matrix` if that `is_transposed`.

    Each row of `x` has `inputs` elements. The sums are float32, in an order that depends on the
    instruction set, but not on the other rows or on `threads`.
    """

def copy(target: NDArray[np.uint8], source: NDArray[np.uint8], *, threads: int = 0) -> None:
    """Copies `source` into `target`, which must not overlap it."""

def add_checksums(
    sums: NDArray[np.uint32],
    pages: NDArray[np.uint8],
    skip: int,
    block_pages: int,
    *,
    instruction_set: str | None = None,
) -> None:
    """Adds a hash of each page of 4096 bytes, and of its place in its block, to that block's sum.

    The first page comes `skip` pages into the first block. It runs on the calling thread.
    """

def instruction_sets() -> list[str]:
    """Returns those of "avx512", "avx2", "neon" and "baseline" that this CPU runs, best first."""
