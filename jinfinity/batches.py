"""Splits a step's arguments into micro-batches, and joins their results."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinfinity.errors import Error
from jinfinity.tracing import Arguments, arguments


class MicroBatches:
    """The arguments of one step.

    Attributes:
        first: The arguments of the first micro-batch, which stand for all.
        shared: For each of its arrays, whether every micro-batch gets the same one.
    """

    def __init__(self, batch: Any, rest: tuple[Any, ...], count: int, weights: Any) -> None:
        self._shares = _shares(weights, count)
        if count > 1:
            _check_divisible(batch, count)
        self._all = [arguments(_part(batch, rest, i, count)) for i in range(count)]
        self.first: Arguments = self._all[0]
        own = len(arguments((batch,)).arrays) if count > 1 else 0
        self.shared = [i >= own and not _is_key(x) for i, x in enumerate(self.first.arrays)]

    def inputs(self) -> list[Any]:
        """An array for each input of the step's program."""
        if len(self._all) == 1:
            return self.first.arrays
        pairs = zip(self._all, self._shares, strict=True)
        return [x for args, share in pairs for x in (*args.arrays, share)]

    def join(self, outputs: Sequence[jax.Array]) -> list[jax.Array]:
        """The weighted mean of the losses, and each aux with a leading axis."""
        count = len(self._all)
        if count == 1:
            return list(outputs)
        width = len(outputs) // count
        losses, *aux = (jnp.stack(outputs[i::width]) for i in range(width))
        mean = jnp.where(self._shares > 0, self._shares * losses.astype(np.float32), 0).sum()
        return [mean.astype(losses.dtype), *aux]


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _part(batch: Any, rest: tuple[Any, ...], index: int, count: int) -> tuple[Any, ...]:
    if count == 1:
        return batch, *rest

    def rows(leaf: Any) -> Any:
        size = leaf.shape[0] // count
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((size, *leaf.shape[1:]), leaf.dtype)
        return leaf[index * size : (index + 1) * size]

    def folded(leaf: Any) -> Any:
        if not _is_key(leaf):
            return leaf
        keys = jax.vmap(lambda key: jax.random.fold_in(key, index))(leaf.reshape(-1))
        return keys.reshape(leaf.shape)

    return jax.tree.map(rows, batch), *jax.tree.map(folded, rest)


def _check_divisible(batch: Any, count: int) -> None:
    for path, leaf in jax.tree.flatten_with_path(batch)[0]:
        shape = tuple(getattr(leaf, "shape", ()))
        if not shape or shape[0] % count or not shape[0]:
            raise Error(
                f"batch{jax.tree_util.keystr(path)} has shape {shape}, which cannot be split into "
                f"micro_batches={count} on its leading axis. Use a batch size that is a multiple "
                f"of {count}, and pass what should not be split after the batch."
            )


def _shares(weights: Any, count: int) -> np.ndarray:
    values = np.ones(count) if weights is None else np.asarray(weights, np.float64)
    if values.shape != (count,) or not ((values >= 0).all() and 0 < values.sum() < np.inf):
        raise Error(
            f"weights={weights!r} cannot weight micro_batches={count}. Give one finite number for "
            "each micro-batch, none negative and at least one positive."
        )
    return (values / values.sum()).astype(np.float32)
