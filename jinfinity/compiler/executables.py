"""Graphs compiled for the devices, each distinct one once."""

import contextlib
import functools
import itertools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Sharding
from jax.stages import Compiled, Wrapped

from jinfinity.compiler import costs
from jinfinity.compiler.cache_keys import CacheKeys
from jinfinity.compiler.graph import Graph, Value
from jinfinity.compiler.stand_ins import with_stand_ins
from jinfinity.core import compat
from jinfinity.core.interrupts import Outcome
from jinfinity.distributed.sharding import DeviceMesh, on_mesh

# Each compilation holds tens of megabytes, which come out of the allowance beside the budgets.
# One core is left to Python.
_COMPILE_THREADS = 2 if (os.cpu_count() or 1) > 2 else 1
# Optimising the machine code takes most of the time, and makes no difference to the buffers.
_FOR_MEMORY_ANALYSIS = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
# XLA times cuBLAS and Triton for each product. With no GPU to time them on, a plan allows for both.
_LIBRARIES = ({"xla_gpu_enable_triton_gemm": False}, {"xla_gpu_enable_triton_gemm": True})
# Without this flag, only Hopper and later GPUs compute during a stage's all-gather.
_HIDING_LATENCY = "xla_gpu_enable_latency_hiding_scheduler"
# Autotuning allocates GPU memory that no budget counts, so only one compilation may do it at once.
_AUTOTUNING = threading.Lock()

logger = logging.getLogger(__name__)
"""Gets a debug record each second of a wait for the compiler, and one when the wait is over.

Their attribute `is_waiting` tells them apart.
"""

CompilerOptions = Mapping[str, Any]
"""Options for XLA's compiler, by flag name."""

Rewrite = Callable[[Graph], Graph]

Shardings = tuple[Sharding | None, ...]
"""A sharding for each input or each output. XLA chooses for an output that has None."""


class Executable:
    """A graph with its shardings, compiled when it is first run or asked for its memory.

    An eager call is the exception: it is run as it is, and states its own memory.
    """

    def __init__(
        self, graph: Graph, inputs: Shardings, outputs: Shardings, cache: "ExecutableCache"
    ) -> None:
        self.graph = graph
        self.inputs, self._outputs = inputs, outputs
        self._cache = cache
        self._compiled: Outcome[list[Compiled]] | None = None

    def __call__(self, *args: jax.Array) -> list[jax.Array]:
        return self.graph(*args) if self.graph.is_eager else self.compiled(*args)

    def jitted(self) -> tuple[Wrapped, list[jax.ShapeDtypeStruct]]:
        """The graph as a jitted function, and the types of its arguments."""
        graph = with_stand_ins(self.graph) if self._cache.has_stand_ins else self.graph

        def executable(*args: jax.Array) -> list[jax.Array]:
            return graph(*args)

        jitted = jax.jit(executable, out_shardings=list(self._outputs))
        return jitted, list(map(Value.abstract, graph.inputs, self.inputs))

    def start_compiling(self, pool: ThreadPoolExecutor) -> None:
        if self._compiled is not None or self.graph.is_eager:
            return
        has_x64 = compat.has_x64()
        jitted, types = self.jitted()
        with on_mesh(self._cache.device_mesh.mesh):
            lowered = jitted.lower(*types)

        # The variants differ only in how they multiply matrices.
        variants = self._cache.variants
        variants = variants if len(variants) > 1 and self.cost.has_products else variants[:1]

        def compile_() -> list[Compiled]:
            with self._cache.compile_lock, jax.enable_x64(has_x64):
                return [lowered.compile(dict(options) or None) for options in variants]

        self._compiled = self._cache.backlog.submit(pool, compile_, len(self.graph.ops))

    @functools.cached_property
    def outputs(self) -> Shardings:
        return tuple(self.compiled.output_shardings) if None in self._outputs else self._outputs

    @functools.cached_property
    def executables(self) -> list[Compiled]:
        """The compiled graph, once for each variant of the options. Real devices have only one."""
        start_compiling([self])
        assert self._compiled is not None
        if not self._compiled.is_done:
            self._cache.backlog.wait_for(self._compiled)
        return self._compiled.result()

    @functools.cached_property
    def compiled(self) -> Compiled:
        return self.executables[0]

    @functools.cached_property
    def cost(self) -> costs.Cost:
        """The FLOPs and memory traffic of one run, on all devices together."""
        return costs.cost(self.graph.ops)

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """XLA's temporaries: what a run needs beside its inputs and outputs."""
        if self.graph.is_eager:
            return int(self.graph.ops[0].params["scratch_bytes"])
        analyses: list[Any] = [x.memory_analysis() for x in self.executables]
        return max(int(x.temp_size_in_bytes) for x in analyses)


def start_compiling(executables: Iterable[Executable]) -> None:
    """Compiles these on background threads, the largest first."""
    pool = ThreadPoolExecutor(_COMPILE_THREADS, "jinfinity-compile")
    for executable in sorted(dict.fromkeys(executables), key=lambda x: -len(x.graph.ops)):
        executable.start_compiling(pool)
    pool.shutdown(wait=False)


class Backlog:
    """The compilations that have not ended, which it logs while a caller waits for one."""

    def __init__(self) -> None:
        self._total = 0
        self._sizes: dict[Outcome[Any], int] = {}

    def submit(
        self, pool: ThreadPoolExecutor, compile_: Callable[[], list[Compiled]], operations: int
    ) -> Outcome[list[Compiled]]:
        """Starts a compilation. People often interrupt the wait for one, so it is no `Future`."""
        compilation = Outcome[list[Compiled]]()

        def run() -> None:
            compilation.compute(compile_)
            del self._sizes[compilation]
            compilation.announce()

        self._total += 1
        self._sizes[compilation] = operations
        pool.submit(run)
        return compilation

    def wait_for(self, compilation: Outcome[Any]) -> None:
        try:
            for seconds in itertools.count():
                if sizes := list(self._sizes.values()):
                    number = self._total - len(sizes) + 1
                    status = f"Compiling executable {number} of {self._total}"
                    details = f"{sizes[0]:,} operations, waited {seconds} s"
                    logger.debug("%s (%s)", status, details, extra={"is_waiting": True})
                with contextlib.suppress(TimeoutError):
                    return compilation.wait(timeout=1)
        finally:
            logger.debug("The wait for the compiler is over", extra={"is_waiting": False})


class ExecutableCache:
    """A cache that gives equal graphs the same `Executable`, for as long as that is in use.

    Args:
        rewrite: Gives an equivalent graph to compile in place of each one.

    Attributes:
        variants: The sets of compiler options with which each graph is compiled.
        compile_lock: Held during each compilation.
        has_stand_ins: Whether custom kernels are replaced, because their accelerator is absent.
    """

    def __init__(
        self, device_mesh: DeviceMesh, *, will_run: bool = True, rewrite: Rewrite | None = None
    ) -> None:
        self._rewrite = rewrite
        self.device_mesh = device_mesh
        self.variants = _variants(device_mesh, will_run)
        platform = device_mesh.local[0].platform
        self.has_stand_ins = device_mesh.is_compile_only or (not will_run and platform == "cpu")
        autotunes = platform == "gpu" and not device_mesh.is_compile_only
        self.compile_lock = _AUTOTUNING if autotunes else contextlib.nullcontext()
        self.backlog = Backlog()
        self._known = weakref.WeakValueDictionary[Hashable, Executable]()

    def __call__(
        self, graph: Graph, inputs: Shardings | None = None, outputs: Shardings | None = None
    ) -> Executable:
        """The executable for `graph`. By default its inputs and outputs are replicated."""
        graph = self._rewrite(graph) if self._rewrite else graph
        replicated = self.device_mesh.sharding()
        inputs = inputs or (replicated,) * len(graph.inputs)
        outputs = outputs or (replicated,) * len(graph.outputs)
        key = CacheKeys(derivatives=False).graph(graph), inputs, outputs
        return self._known.setdefault(key, Executable(graph, inputs, outputs, self))


def _variants(device_mesh: DeviceMesh, will_run: bool) -> list[CompilerOptions]:
    if device_mesh.local[0].platform != "gpu":
        return [{} if will_run else _FOR_MEMORY_ANALYSIS]
    hides = device_mesh.count > 1 and _HIDING_LATENCY not in os.environ.get("XLA_FLAGS", "")
    options = {_HIDING_LATENCY: True} if hides else {}
    if device_mesh.is_compile_only:
        return [{**_FOR_MEMORY_ANALYSIS, **options, **library} for library in _LIBRARIES]
    # Slower code would change which library wins, so a plan on a real GPU compiles as a run does.
    return [options]
