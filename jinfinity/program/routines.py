"""Graphs compiled for the devices, each distinct one once."""

import functools
import os
import weakref
from collections.abc import Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Sharding

from jinfinity import compat
from jinfinity.program import costs
from jinfinity.program.graph import Graph, Value
from jinfinity.program.identity import Keys
from jinfinity.sharding import Spread, on_mesh

# Each compilation holds tens of megabytes, which come out of the allowance beside the budgets.
# One core is left to Python.
_COMPILERS = 2 if (os.cpu_count() or 1) > 2 else 1
# The machine code's quality makes no difference to the buffers, and takes most of the time.
_ONLY_TO_MEASURE = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}


Shardings = tuple[Sharding | None, ...]
"""One for each input or output. XLA chooses for an output that has None."""


class Routine:
    """A graph that is compiled when it is first measured or run."""

    def __init__(
        self, graph: Graph, inputs: Shardings, outputs: Shardings, routines: "Routines"
    ) -> None:
        self.graph, self.inputs, self._outputs = graph, inputs, outputs
        self._mesh, self._options = routines.spread.mesh, routines.options
        self._compiled: Future[Any] | None = None

    def jitted(self) -> tuple[Any, list[jax.ShapeDtypeStruct]]:
        """The function, and the types of its arguments."""
        graph = self.graph

        def routine(*args: Any) -> list[Any]:
            return graph(*args)

        options = {"out_shardings": list(self._outputs), "compiler_options": self._options}
        return jax.jit(routine, **options), list(map(Value.abstract, graph.inputs, self.inputs))  # type: ignore[call-overload]

    def start_compiling(self, pool: ThreadPoolExecutor) -> None:
        if self._compiled is not None:
            return
        has_x64, (jitted, types) = compat.has_x64(), self.jitted()
        with on_mesh(self._mesh):
            lowered = jitted.lower(*types)

        def compile_() -> Any:
            with jax.enable_x64(has_x64):
                return lowered.compile()

        self._compiled = pool.submit(compile_)

    @functools.cached_property
    def outputs(self) -> Shardings:
        return tuple(self.executable.output_shardings) if None in self._outputs else self._outputs

    @functools.cached_property
    def executable(self) -> Any:
        start_compiling([self])
        assert self._compiled is not None
        return self._compiled.result()

    @functools.cached_property
    def cost(self) -> costs.Cost:
        """On all devices together."""
        return costs.cost(self.graph.ops)

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """XLA's temporaries: what a run needs beside its inputs and outputs."""
        return int(self.executable.memory_analysis().temp_size_in_bytes)


def start_compiling(routines: Iterable[Routine]) -> None:
    """In the background and side by side, the largest first."""
    pool = ThreadPoolExecutor(_COMPILERS, "jinfinity-compile")
    for routine in sorted(dict.fromkeys(routines), key=lambda routine: -len(routine.graph.ops)):
        routine.start_compiling(pool)
    pool.shutdown(wait=False)


class Routines:
    """Gives graphs that compute the same thing the same routine, for as long as one is in use."""

    def __init__(self, spread: Spread, *, will_run: bool = True) -> None:
        self.spread, self.options = spread, None if will_run else _ONLY_TO_MEASURE
        self._known: weakref.WeakValueDictionary[Hashable, Routine] = weakref.WeakValueDictionary()

    def __call__(
        self, graph: Graph, inputs: Shardings | None = None, outputs: Shardings | None = None
    ) -> Routine:
        """By default every device has all of every array."""
        whole = self.spread.sharding()
        inputs, outputs = (
            inputs or (whole,) * len(graph.inputs),
            outputs or (whole,) * len(graph.outputs),
        )
        key = Keys(derivatives=False).graph(graph), inputs, outputs
        return self._known.setdefault(key, Routine(graph, inputs, outputs, self))
