"""Stores frozen leaves that are narrower than a byte, such as `int4`, several values to a byte.

NumPy gives each such value a whole byte. So the tiers, the link and the planner get a `uint8` leaf
in its place, packed along the last axis with the first value in the lowest bits:

    int4[2, 5]   1 2 3 4 5     is stored as    uint8[2, 3]   0x21 0x43 0x05
                 0 0 7 0 -1                                  0x00 0x07 0x0f

The traced function unpacks it, with operations through which the compiler can push a slice. The
unpacked leaf is therefore a view, and a stage unpacks only the tile that it uses. The optimizer,
`engine.params` and checkpoints see the original shape.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jinfinity.core.boxes import Box, BoxedArray, LazyArray, extents, slices
from jinfinity.core.errors import Error
from jinfinity.optim.program import OptimizerProgram

_Abstract = jax.ShapeDtypeStruct
_Reader = Callable[[Box], np.ndarray]


def is_packed(dtype: Any) -> bool:
    return jax.dtypes.itemsize_bits(dtype) in (2, 4)


def check_dtype(dtype: Any, name: str) -> None:
    if jax.dtypes.itemsize_bits(dtype) < 8 and not is_packed(dtype):
        raise Error(
            f"{name} is {dtype}. Of the types narrower than a byte, only those of 2 and 4 bits "
            "can be stored. Convert it to one of those, or to a type of 8 bits."
        )


def stored_type(like: _Abstract) -> _Abstract:
    """The type that a leaf has in the tiers."""
    if not is_packed(like.dtype):
        return like
    *outer, size = like.shape or (1,)
    return _Abstract((*outer, -(-size // len(_shifts(like.dtype)))), np.uint8)


def saved_type(like: _Abstract, stored: np.dtype) -> _Abstract:
    """The type in a checkpoint of a leaf that the tiers hold as `stored`.

    A packed leaf has its own dtype, unless that is unsigned: TensorStore has none below `uint8`.
    """
    is_unsigned = jax.dtypes.issubdtype(like.dtype, np.unsignedinteger)
    return like if is_packed(like.dtype) and not is_unsigned else _Abstract(like.shape, stored)


def unpack(stored: jax.Array, like: _Abstract) -> jax.Array:
    """Traces the conversion of a leaf from its `stored_type` back to `like`."""
    if not is_packed(like.dtype):
        return stored
    bits, shifts = jax.dtypes.itemsize_bits(like.dtype), _shifts(like.dtype)
    # Only an operation between a view and a constant is always a view, so these are no iota.
    fields = lax.shift_right_logical(stored[..., None], shifts.reshape(*[1] * stored.ndim, -1))
    row = (*stored.shape[:-1], stored.shape[-1] * len(shifts))
    codes = lax.reshape(fields & np.uint8(2**bits - 1), row)
    codes = lax.slice_in_dim(codes, 0, (like.shape or (1,))[-1], axis=-1).reshape(like.shape)
    return lax.bitcast_convert_type(codes.astype(f"uint{bits}"), like.dtype)


def packed(sources: Mapping[int, LazyArray]) -> dict[int, LazyArray]:
    """The arrays from which to fill the tiers, each in its `stored_type`."""
    return {number: _Packed(x) if is_packed(x.dtype) else x for number, x in sources.items()}


def read_values(read: _Reader, dtype: Any, box: Box) -> np.ndarray:
    """Reads a box of a packed leaf, given a function that reads a box of its bytes."""
    shifts = _shifts(dtype)
    *outer, (start, stop) = box or ((0, 1),)
    first, skip = divmod(start, len(shifts))
    fields = read((*outer, (first, -(-stop // len(shifts)))))[..., None] >> shifts
    fields &= 2 ** jax.dtypes.itemsize_bits(dtype) - 1
    codes = fields.reshape(*fields.shape[:-2], -1)[..., skip : skip + stop - start]
    return codes.reshape(extents(box)).view(dtype)


def unpacked_part(like: _Abstract | None, box: Box, read: _Reader) -> tuple[Box, _Reader]:
    """Turns a stored box and its reader into the box of the values in it, and their reader."""
    if like is None or not is_packed(like.dtype):
        return box, read
    return _values_in(box, like), lambda part: read_values(read, like.dtype, part)


def checked_frozen(
    split: Callable[[], OptimizerProgram], likes: Sequence[_Abstract], names: Sequence[str]
) -> OptimizerProgram:
    """Returns the optimizer from `split`, or raises if it computes with a packed leaf."""
    narrow = [leaf for leaf, like in enumerate(likes) if is_packed(like.dtype)]

    def refusal(problem: str, leaf: int) -> Error:
        return Error(
            f"{problem} with {names[leaf]}, but a leaf of {likes[leaf].dtype} is narrower than a "
            "byte and must be frozen. Make optax.partition the outermost transformation, with "
            "optax.set_to_zero() for such leaves and any clipping inside the part that trains."
        )

    try:
        program = split()
    except (TypeError, ValueError) as error:
        if not narrow:
            raise
        # JAX refuses most arithmetic on these types, and in obscure words.
        problem = f"The optimizer failed: {type(error).__name__}: {error}\nIt may compute"
        raise refusal(problem, narrow[0]) from error
    for leaf in narrow:
        if program.leaves[leaf].reads_gradient or program.leaves[leaf].state:
            raise refusal("The optimizer computes", leaf)
    return program


class _Packed(BoxedArray):
    """A lazy array that is packed as it is read."""

    def __init__(self, array: LazyArray) -> None:
        self._array, self._like = array, _Abstract(array.shape, array.dtype)
        super().__init__(stored_type(self._like).shape, np.uint8)

    def read(self, box: Box) -> np.ndarray:
        dtype = self._like.dtype
        shifts, values = _shifts(dtype), _values_in(box, self._like)
        codes = np.zeros((*extents(box[:-1]), extents(box)[-1] * len(shifts)), np.uint8)
        block = np.atleast_1d(self._array[slices(values)])
        codes[..., : block.shape[-1]] = block.view(np.uint8)
        codes &= 2 ** jax.dtypes.itemsize_bits(dtype) - 1
        result = np.zeros(extents(box), np.uint8)
        for index, shift in enumerate(shifts):
            result |= codes[..., index :: len(shifts)] << shift
        return result


def _shifts(dtype: Any) -> np.ndarray:
    """The position in a byte of each value that it holds."""
    return np.arange(0, 8, jax.dtypes.itemsize_bits(dtype), dtype=np.uint8)


def _values_in(box: Box, like: _Abstract) -> Box:
    """The box of the values that a box of a packed leaf's bytes holds."""
    if not like.shape:
        return ()
    start, stop = (min(edge * len(_shifts(like.dtype)), like.shape[-1]) for edge in box[-1])
    return (*box[:-1], (start, stop))
