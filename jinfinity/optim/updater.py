"""Applies an optimizer to chunks: natively or through XLA on the host, or on the device."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinfinity import _native
from jinfinity.layout import Window
from jinfinity.planning.chunks import Chunk
from jinfinity.program.graph import Graph
from jinfinity.program.optimizer import Formula, Measure, OptimizerProgram

# XLA cannot work in the pool, so it gets blocks whose copies are too small to count.
_BLOCK = 1 << 18
_COMBINE: dict[str, Any] = {
    "reduce_sum": "sum",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "all",
    "reduce_or": "any",
}


class Updater:
    """Holds the optimizer's shared state, and the scalars of the step being applied.

    Attributes:
        gradient_norm: That of the last settled step, if the optimizer measures all of it.
    """

    def __init__(self, program: OptimizerProgram, shared_state: Sequence[np.ndarray]) -> None:
        self._program = program
        self.shared_state = list(shared_state)
        self.gradient_norm: np.float32 | None = None
        self._cpu = jax.local_devices(backend="cpu")[0]
        self._shared = jax.jit(program.shared.__call__)
        self._kernels: dict[tuple[Graph, int, str | None], Callable[..., Any]] = {}
        self._early: list[np.ndarray] = []
        self._scalars: list[np.ndarray] = []
        self._measures = sorted(
            (measure for leaf in program.leaves for measure in leaf.measures), key=lambda x: x.index
        )
        self._partials: list[dict[Window, Any]] = [{} for _ in self._measures]

    def prepare(self) -> None:
        """Computes the scalars that measures use, none of which depends on a measure."""
        if any(measure.formula.scalars for measure in self._measures):
            types = self._program.shared.inputs[len(self.shared_state) :]
            self._early = self._run_shared([np.zeros((), x.dtype) for x in types])[1]

    def settle(self) -> None:
        """Advances the shared state by a step, and computes that step's scalars."""
        types = self._program.shared.inputs[len(self.shared_state) :]
        totals = [self._total(measure) for measure in self._measures]
        with np.errstate(over="ignore"):
            results = [
                np.asarray(x).astype(type_.dtype) for x, type_ in zip(totals, types, strict=True)
            ]
            self.shared_state, self._scalars = self._run_shared(results)
            squares = [
                next((totals[x.index] for x in leaf.measures if x.is_sum_of_squares), None)
                for leaf in self._program.leaves
                if leaf.reads_gradient
            ]
            if squares and all(square is not None for square in squares):
                self.gradient_norm = np.float32(math.sqrt(sum(squares)))  # type: ignore[arg-type]

    def measure(self, chunk: Chunk, gradients: Sequence[Any], on_device: bool) -> None:
        for window, gradient in zip(chunk.windows, gradients, strict=True):
            for measure in self._program.leaves[window.leaf].measures:
                self._partials[measure.index][window] = self._reduce(measure, gradient, on_device)

    def update(
        self,
        chunk: Chunk,
        gradients: Sequence[Any],
        weights: list[Any],
        state: list[Any],
        on_device: bool,
    ) -> None:
        """Changes host arrays in place, and replaces device arrays in the lists."""
        end = 0
        for i, window in enumerate(chunk.windows):
            leaf = self._program.leaves[window.leaf]
            start, end = end, end + len(leaf.state)
            arrays = [gradients[i], weights[i], *state[start:end]]
            assert leaf.formula is not None, "frozen leaves have chunks of their own"
            scalars = [self._scalars[index] for index in leaf.formula.scalars]
            if on_device:
                weights[i], *state[start:end] = self._kernel(leaf.formula)(*arrays, *scalars)
                continue
            flat = [array.reshape(-1) for array in arrays]
            if leaf.adam is not None:
                _native.adamw(flat[1], flat[2], flat[3], flat[0], self._scalars[leaf.adam])
                continue
            for block in _blocks(flat):
                results = self._kernel(leaf.formula)(*jax.device_put(block, self._cpu), *scalars)
                for array, result in zip(block[1:], jax.block_until_ready(results), strict=True):
                    array[...] = result
        if on_device:
            jax.block_until_ready((weights, state))

    def _run_shared(self, measures: Sequence[np.ndarray]) -> tuple[list[Any], list[Any]]:
        with jax.default_device(self._cpu):
            results = [np.array(x) for x in self._shared(*self.shared_state, *measures)]
        return results[: len(self.shared_state)], results[len(self.shared_state) :]

    def _reduce(self, measure: Measure, gradient: Any, on_device: bool) -> list[Any]:
        if measure.is_sum_of_squares and not on_device and gradient.dtype == np.float32:
            return [_native.sum_of_squares(gradient.reshape(-1))[0]]
        scalars = [self._early[index] for index in measure.formula.scalars]
        kernel = self._kernel(measure.formula, _COMBINE[measure.reduction])
        blocks = [[gradient]] if on_device else _blocks([gradient.reshape(-1)])
        with jax.default_device(self._cpu):
            return [np.asarray(kernel(*block, *scalars)).item() for block in blocks]

    def _total(self, measure: Measure) -> Any:
        """Combines in double precision and in the order of the windows, not of their arrival."""
        partials = self._partials[measure.index]
        values = [value for window in sorted(partials) for value in partials[window]]
        return getattr(np, _COMBINE[measure.reduction])(values) if values else _empty(measure)

    def _kernel(self, formula: Formula, combine: str | None = None) -> Callable[..., Any]:
        graph, count = formula.graph, len(formula.graph.inputs) - len(formula.scalars)
        key = (graph, count, combine)
        if key not in self._kernels:
            kernel = functools.partial(_apply, graph, count, combine)
            self._kernels[key] = jax.jit(kernel, donate_argnums=range(1, count))
        return self._kernels[key]


def _apply(graph: Graph, count: int, combine: str | None, *args: jax.Array) -> Any:
    """A graph of scalars on each element of the first `count` arguments."""
    arrays, scalars = args[:count], args[count:]
    results = jax.vmap(lambda *xs: graph(*xs, *scalars))(*(x.reshape(-1) for x in arrays))
    if combine:
        wide = combine == "sum" and results[0].dtype.itemsize < 4
        return getattr(jnp, combine)(results[0].astype(np.float32) if wide else results[0])
    return [result.reshape(arrays[0].shape) for result in results]


def _blocks(arrays: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
    for start in range(0, len(arrays[0]), _BLOCK):
        yield [array[start : start + _BLOCK] for array in arrays]


def _empty(measure: Measure) -> Any:
    """The reduction of a leaf with no elements."""
    return {"reduce_max": -np.inf, "reduce_min": np.inf, "reduce_and": True}.get(
        measure.reduction, 0
    )
