"""Graphs compiled for a device, each distinct one once."""

import functools
import weakref
from collections.abc import Hashable
from typing import Any

import jax

from jinfinity.program.graph import Graph
from jinfinity.program.identity import Keys


class Routine:
    """A graph that is compiled when it is first measured or run."""

    def __init__(self, graph: Graph, device: Any) -> None:
        self.graph = graph
        self._sharding = jax.sharding.make_single_device_sharding(device)

    @functools.cached_property
    def executable(self) -> Any:
        graph = self.graph

        def routine(*args: Any) -> list[Any]:
            return graph(*args)

        args = (value.abstract(self._sharding) for value in graph.inputs)
        return jax.jit(routine, out_shardings=self._sharding).lower(*args).compile()

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """XLA's temporaries: what a run needs beside its inputs and outputs."""
        return int(self.executable.memory_analysis().temp_size_in_bytes)


class Routines:
    """Gives graphs that compute the same thing the same routine, for as long as one is in use."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._known: weakref.WeakValueDictionary[Hashable, Routine] = weakref.WeakValueDictionary()

    def __call__(self, graph: Graph) -> Routine:
        key = Keys(derivatives=False).graph(graph)
        return self._known.setdefault(key, Routine(graph, self.device))
