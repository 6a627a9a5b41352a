"""An optimizer's formulas as XLA runs them on stored windows."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinfinity.layout import Box, extents, slices
from jinfinity.program.optimizer import Formula


class Kernel(NamedTuple):
    """A formula on one window, or on all the `boxes` of a whole leaf.

    Attributes:
        reduction: For a measure, which is all that it then returns.
        copy_dtype: That of the copy used for compute, if the weights are separate masters.
    """

    formula: Formula
    boxes: tuple[Box, ...]
    reduction: str | None = None
    copy_dtype: Any = None

    def __call__(
        self,
        gradients: Sequence[jax.Array],
        weights: Sequence[jax.Array],
        state: Sequence[jax.Array],
        scalars: Sequence[jax.Array],
        unscale: jax.Array,
    ) -> Any:
        """The new weights, their copies and the new state."""
        gradient, dtype = self._joined(gradients), self.formula.graph.inputs[0].dtype
        if jnp.issubdtype(dtype, jnp.inexact):
            gradient = gradient.astype(dtype) * unscale.astype(dtype)
        rest = [self._joined(weights), *state] if self.formula.reads_state else []
        first, *state = self.formula([gradient, *rest], scalars)
        if self.reduction:
            is_narrow = self.reduction == "sum" and first.dtype.itemsize < 4
            return getattr(jnp, self.reduction)(first.astype(np.float32) if is_narrow else first)
        weights = [first[slices(box)] for box in self.boxes] or [first]
        copies = [] if self.copy_dtype is None else [x.astype(self.copy_dtype) for x in weights]
        return weights, copies, state

    def _joined(self, windows: Sequence[jax.Array]) -> jax.Array:
        if len(windows) == 1:
            return windows[0]
        leaf = jnp.zeros(self.formula.graph.inputs[0].shape, windows[0].dtype)
        for window, box in zip(windows, self.boxes, strict=True):
            leaf = lax.dynamic_update_slice(leaf, window, [start for start, _ in box])
        return leaf


class Kernels:
    """Jits each distinct kernel once."""

    def __init__(self) -> None:
        self._jitted: dict[Kernel, Any] = {}
        self.scratch_bytes = functools.cache(self._scratch_bytes)

    def __getitem__(self, kernel: Kernel) -> Any:
        # Where its scalars lie among the shared results makes no difference to the code.
        formula = kernel.formula
        bare = Formula(formula.graph, (0,) * len(formula.scalars), formula.is_pointwise)
        key = kernel._replace(formula=bare)
        if key not in self._jitted:
            donated = () if kernel.reduction else (1, 2)
            self._jitted[key] = jax.jit(key.__call__, donate_argnums=donated)
        return self._jitted[key]

    def _scratch_bytes(self, kernel: Kernel, gradient_dtype: Any, device: Any) -> int:
        """What a whole leaf's kernel needs beside its inputs."""
        sharding = jax.sharding.make_single_device_sharding(device)
        inputs = [value.abstract(sharding) for value in kernel.formula.graph.inputs]
        end = len(inputs) - len(kernel.formula.scalars)

        def windows(dtype: Any) -> list[jax.ShapeDtypeStruct]:
            shapes = map(extents, kernel.boxes)
            return [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape in shapes]

        weights = windows(inputs[1].dtype) if kernel.formula.reads_state else []
        args = windows(gradient_dtype), weights, inputs[2:end], inputs[end:], np.float32(1)
        sizes = self[kernel].lower(*args).compile().memory_analysis()
        return int(sizes.temp_size_in_bytes + sizes.output_size_in_bytes)
