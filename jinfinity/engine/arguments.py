"""Separates a call's arguments into those that are traced and those that are static."""

import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import jax
import numpy as np

from jinfinity.compiler.tracing import abstract
from jinfinity.core.boxes import LazyArray
from jinfinity.core.errors import Error

_Abstract = jax.ShapeDtypeStruct
# These become part of a plan, so they must not be able to change behind its back.
_STATIC = (bool, str, bytes, enum.Enum, np.dtype, type, FunctionType)
_IN_MEMORY = (np.ndarray, np.generic, jax.Array)


@dataclass(frozen=True)
class _Streamed:
    """Marks an argument's lazy array that is streamed like a frozen weight."""

    array: LazyArray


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
    streamed: list[LazyArray]
    signature: Hashable
    rebuild: Callable[[Sequence[Any], Sequence[Any]], Any]


def marked(tree: Any, streams: Callable[[Any], bool] = lambda _: True) -> Any:
    """`tree`, marked so that `arguments` streams each lazy array that `streams` accepts."""

    def mark(leaf: Any) -> Any:
        is_array = all(hasattr(leaf, name) for name in ("shape", "dtype", "__getitem__"))
        is_lazy = isinstance(leaf, np.memmap) or not isinstance(leaf, _IN_MEMORY)
        return _Streamed(leaf) if is_array and is_lazy and streams(leaf) else leaf

    return jax.tree.map(mark, tree)


def arguments(args: tuple[Any, ...]) -> Arguments:
    leaves, tree = jax.tree.flatten(args)
    static, streamed = {}, {}
    arrays, types = [], []
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, _Streamed):
            streamed[index] = leaf.array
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
    likes = {index: abstract(leaf) for index, leaf in streamed.items()}

    def rebuild(frozen: Sequence[Any], values: Sequence[Any]) -> Any:
        known, traced = static | dict(zip(likes, frozen, strict=True)), iter(values)
        return jax.tree.unflatten(
            tree, [known[i] if i in known else next(traced) for i in range(count)]
        )

    signature = tree, tuple(types), tuple(static.items()), tuple(likes.items())
    return Arguments(arrays, types, list(streamed.values()), signature, rebuild)
