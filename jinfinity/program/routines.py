"""Graphs compiled for a device, each distinct one once."""

import functools
import os
import weakref
from collections.abc import Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinfinity.program.graph import Graph
from jinfinity.program.identity import Keys

# Each compilation holds tens of megabytes, which come out of the allowance beside the budgets.
# One core is left to Python.
_COMPILERS = 2 if (os.cpu_count() or 1) > 2 else 1
# The machine code's quality makes no difference to the buffers, and takes most of the time.
_ONLY_TO_MEASURE = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}


class Routine:
    """A graph that is compiled when it is first measured or run."""

    def __init__(self, graph: Graph, device: Any, options: dict[str, Any] | None) -> None:
        self.graph, self._options = graph, options
        self._sharding = jax.sharding.make_single_device_sharding(device)
        self._compiled: Future[Any] | None = None

    def start_compiling(self, pool: ThreadPoolExecutor) -> None:
        if self._compiled is not None:
            return
        graph, has_x64 = self.graph, jnp.result_type(float) == np.float64

        def routine(*args: Any) -> list[Any]:
            return graph(*args)

        jitted = jax.jit(routine, out_shardings=self._sharding, compiler_options=self._options)
        lowered = jitted.lower(*(value.abstract(self._sharding) for value in graph.inputs))

        def compile_() -> Any:
            with jax.enable_x64(has_x64):
                return lowered.compile()

        self._compiled = pool.submit(compile_)

    @functools.cached_property
    def executable(self) -> Any:
        start_compiling([self])
        assert self._compiled is not None
        return self._compiled.result()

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

    def __init__(self, device: Any, *, will_run: bool = True) -> None:
        self.device, self._options = device, None if will_run else _ONLY_TO_MEASURE
        self._known: weakref.WeakValueDictionary[Hashable, Routine] = weakref.WeakValueDictionary()

    def __call__(self, graph: Graph) -> Routine:
        key = Keys(derivatives=False).graph(graph)
        return self._known.setdefault(key, Routine(graph, self.device, self._options))
