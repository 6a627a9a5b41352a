"""Graphs compiled for a device, each distinct one once."""

import functools
import weakref
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinfinity.program.graph import Graph
from jinfinity.program.identity import Keys

# Each compilation holds tens of megabytes, which come out of the allowance beside the budgets.
_COMPILERS = 2


class Routine:
    """A graph that is compiled when it is first measured or run."""

    def __init__(self, graph: Graph, device: Any) -> None:
        self.graph = graph
        self._sharding = jax.sharding.make_single_device_sharding(device)
        self.compiled: Any = None

    def lower(self) -> Any:
        graph = self.graph

        def routine(*args: Any) -> list[Any]:
            return graph(*args)

        args = (value.abstract(self._sharding) for value in graph.inputs)
        return jax.jit(routine, out_shardings=self._sharding).lower(*args)

    @property
    def executable(self) -> Any:
        self.compiled = self.compiled or self.lower().compile()
        return self.compiled

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """XLA's temporaries: what a run needs beside its inputs and outputs."""
        return int(self.executable.memory_analysis().temp_size_in_bytes)


def compile_all(routines: Iterable[Routine]) -> None:
    """Compiles side by side, the largest first, while the next are being lowered."""
    waiting = [routine for routine in dict.fromkeys(routines) if routine.compiled is None]
    has_x64 = jnp.result_type(float) == np.float64

    def compile_one(lowered: Any) -> Any:
        with jax.enable_x64(has_x64):
            return lowered.compile()

    with ThreadPoolExecutor(_COMPILERS, "jinfinity-compile") as pool:
        waiting.sort(key=lambda routine: -len(routine.graph.ops))
        results = [pool.submit(compile_one, routine.lower()) for routine in waiting]
        for routine, result in zip(waiting, results, strict=True):
            routine.compiled = result.result()


class Routines:
    """Gives graphs that compute the same thing the same routine, for as long as one is in use."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._known: weakref.WeakValueDictionary[Hashable, Routine] = weakref.WeakValueDictionary()

    def __call__(self, graph: Graph) -> Routine:
        key = Keys(derivatives=False).graph(graph)
        return self._known.setdefault(key, Routine(graph, self.device))
