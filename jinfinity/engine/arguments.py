"""Separates a call's arguments into those that are traced, streamed and static."""

import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import jax
import numpy as np

from jinfinity.checkpoint.safetensors import StoredTensor
from jinfinity.compiler.tracing import abstract, is_key
from jinfinity.core.boxes import BoxedArray
from jinfinity.core.errors import Error
from jinfinity.engine import packing
from jinfinity.engine.params import CallerArray

_Abstract = jax.ShapeDtypeStruct
# These become part of a plan, so they must not be able to change behind its back.
_STATIC = (bool, str, bytes, enum.Enum, np.dtype, type, FunctionType)
_IN_MEMORY = (np.ndarray, np.generic, jax.Array)


@dataclass(frozen=True, eq=False)
class Streamed:
    """An argument's array that is streamed like a frozen weight, from where the caller has it."""

    array: Any

    @functools.cached_property
    def like(self) -> _Abstract:
        """Its type as the function sees it."""
        return abstract(self.array)

    @functools.cached_property
    def sent(self) -> _Abstract:
        """Its type on the way to the device, which is as narrow as it can be."""
        is_widened = (
            isinstance(self.array, StoredTensor)
            and self.array.as_stored().nbytes < self.array.nbytes
        )
        return abstract(self.array.as_stored()) if is_widened else packing.stored_type(self.like)

    def source(self) -> BoxedArray:
        """The array with the type in which it is `sent`, ready to be read."""
        if isinstance(self.array, BoxedArray):
            self.array.settle()
        return CallerArray(packing.packed({0: self.array})[0], self.sent)


@dataclass(frozen=True)
class Arguments:
    """A call's arguments. Arrays and numbers are traced, and flags and strings are static.

    Attributes:
        arrays: The traced leaves that go to the device whole. `types` has their shapes and dtypes.
        streamed: The traced leaves that are streamed.
        signature: A key that is equal for calls that can share a plan.
        rebuild: Makes the original pytree around other values for `streamed` and `arrays`.
    """

    arrays: list[Any]
    types: list[_Abstract]
    streamed: list[Streamed]
    signature: Hashable
    rebuild: Callable[[Sequence[Any], Sequence[Any]], Any]


def marked(tree: Any, device_memory: int, keeps: Callable[[Any], bool] = lambda _: False) -> Any:
    """`tree` with `Streamed` around each array to stream, except those that `keeps` accepts.

    Those are its lazy arrays, and its other arrays on the host if they would crowd the device.
    """

    def is_on_host(leaf: Any) -> bool:
        return isinstance(leaf, np.ndarray | _Abstract) and bool(leaf.shape)

    sizes = (leaf.size * leaf.dtype.itemsize for leaf in filter(is_on_host, jax.tree.leaves(tree)))
    are_large = sum(sizes) > device_memory // 2

    def mark(leaf: Any) -> Any:
        is_array = all(hasattr(leaf, name) for name in ("shape", "dtype", "__getitem__"))
        is_lazy = is_array and not isinstance(leaf, _IN_MEMORY)
        # What may be a random key stays an input, so that each micro-batch can get its own.
        is_crowding = are_large and is_on_host(leaf) and not _may_be_key(leaf)
        return Streamed(leaf) if (is_lazy or is_crowding) and not keeps(leaf) else leaf

    return jax.tree.map(mark, tree)


def arguments(args: tuple[Any, ...]) -> Arguments:
    leaves, tree = jax.tree.flatten(args)
    static: dict[int, Any] = {}
    streamed = {}
    arrays, types = [], []
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Streamed):
            streamed[index] = leaf
            continue
        if hasattr(leaf, "dtype") and hasattr(leaf, "shape"):
            like = abstract(leaf)
            is_weak = getattr(leaf, "weak_type", False)
            types.append(_Abstract(like.shape, like.dtype, weak_type=is_weak))
        elif isinstance(leaf, int | float | complex) and not isinstance(leaf, bool):
            types.append(_Abstract((), jax.numpy.result_type(leaf), weak_type=True))
        elif isinstance(leaf, _STATIC):
            static[index] = leaf
            continue
        else:
            raise Error(
                f"An argument holds a {type(leaf).__name__}, which is neither an array nor a "
                "pytree. Pass its arrays in a dict or a tuple, or register it as a pytree."
            )
        is_ready = isinstance(leaf, jax.Array | _Abstract)
        arrays.append(leaf if is_ready else np.asarray(leaf, types[-1].dtype))
    count = len(leaves)
    likes = {index: (leaf.like, leaf.sent) for index, leaf in streamed.items()}

    def rebuild(frozen: Sequence[Any], values: Sequence[Any]) -> Any:
        known, traced = dict(static), iter(values)
        for (index, (like, _)), sent in zip(likes.items(), frozen, strict=True):
            known[index] = packing.unpack(sent, like).astype(like.dtype)
        return jax.tree.unflatten(
            tree, [known[i] if i in known else next(traced) for i in range(count)]
        )

    signature = tree, tuple(types), tuple(static.items()), tuple(likes.items())
    return Arguments(arrays, types, list(streamed.values()), signature, rebuild)


def _may_be_key(leaf: np.ndarray | _Abstract) -> bool:
    return is_key(leaf) or (leaf.dtype == np.uint32 and leaf.shape[-1] <= 4)
