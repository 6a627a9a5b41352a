"""What `Engine` and `Stream` are built on: weights in their tiers, and the plans that use them."""

import contextlib
import json
import socket
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from numpy.typing import ArrayLike

from jinfinity.compiler.cache_keys import is_hashable
from jinfinity.compiler.executables import ExecutableCache
from jinfinity.compiler.lazy_init import InitBudget
from jinfinity.compiler.tracing import user_errors
from jinfinity.config import Config, check_config
from jinfinity.core.boxes import LazyArray
from jinfinity.core.errors import Error
from jinfinity.distributed.process_group import ProcessGroup
from jinfinity.distributed.sharding import DeviceMesh, on_mesh
from jinfinity.engine import batches
from jinfinity.engine.arguments import arguments
from jinfinity.engine.driver import Driver
from jinfinity.engine.params import Weights
from jinfinity.engine.requests import forward_request
from jinfinity.memory.budgets import Budgets, budgets
from jinfinity.planning.chunks import StoragePolicy, TrainingSpec
from jinfinity.planning.hardware import typical_of
from jinfinity.planning.placement import ExecutionPlan
from jinfinity.planning.search import PlanRequest, PlanSearch
from jinfinity.runtime.state import TieredState

_PLANS_KEPT = 32
_T = TypeVar("_T")


class PlannedCall(NamedTuple):
    """A plan, the structure of its results, and the constants that the function closed over."""

    plan: ExecutionPlan
    tree: PyTreeDef
    constants: list[jax.Array | np.ndarray]


class StreamedModel:
    """A model's weights in the tiers, with a plan for each function and shape that it has run.

    Args:
        owner: What error messages call the object that holds it: "engine" or "stream".
        storage: Which weights are read from their own files, and which may be overwritten.

    Attributes:
        sources: The lazy arrays from which the tiers are filled at the first call. The owner sets
            them, numbered as in `TieredState`.
        room: The device memory in which initializers may run.
    """

    def __init__(
        self,
        params: Any,
        config: Config,
        mesh: jax.sharding.Mesh | None,
        owner: str,
        storage: StoragePolicy = StoragePolicy(),  # noqa: B008
    ) -> None:
        check_config(config)
        self.config = config
        self.device_mesh = device_mesh = DeviceMesh(mesh)
        self.process_group = ProcessGroup(device_mesh.processes)
        self.sources: dict[int, LazyArray] = {}
        self.calls: OrderedDict[Hashable, object] = OrderedDict()
        self._owner = owner
        self._storage = storage
        self._executables = ExecutableCache(device_mesh)
        with self.starting():
            self.budgets = _agreed_budgets(config, device_mesh, self.process_group)
            self.weights = Weights(params, config, device_mesh)
            self.state = TieredState(config, self.budgets, device_mesh, self.process_group)
        stored = self.state.stored_on_device
        self.room = InitBudget(device_mesh.local[0], self.budgets.device_memory, stored)
        self._close = weakref.finalize(self, self.state.close)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Wraps a constructor's checks, so that no other process waits for one that fails them."""
        try:
            with on_mesh(None):
                yield
        except BaseException:
            self.process_group.leave()
            raise

    @property
    def is_open(self) -> bool:
        return self._close.alive

    def check_open(self) -> None:
        if not self.is_open:
            raise Error(
                f"This {self._owner} is closed. Use it inside its `with` block, or make a new one."
            )

    def close(self) -> None:
        """Frees the threads, buffers and swap files."""
        self._close()
        self.calls.clear()
        self.forget_sources()

    def forget_sources(self) -> None:
        """Lets go of the caller's arrays, once the tiers hold the state."""
        self.sources = {}
        self.weights.forget()

    def apply(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Runs `fn(params, *args)` as a forward pass."""
        self.check_open()
        with on_mesh(None):
            self.announce("apply", args)
            args = (*batches.global_batch(args[:1], self.device_mesh), *args[1:])
            traced = arguments(args)
            in_batch = len(arguments(args[:1]).arrays)
            shardings = batches.input_shardings(traced, in_batch, self.device_mesh)
            if (held := self.state.plan) is None:
                # Any plan so far is on a layout whose creation failed.
                self.calls.clear()

            def plan() -> Driver[PlannedCall]:
                wanted, tree = forward_request(fn, self.weights, traced, shardings)
                if held:
                    wanted = replace(wanted, layout=held.work.layout, placement=held.placement)
                wanted = replace(wanted, storage=self._storage)
                return Driver(wanted, self.budgets, lambda part: self._fit(part, tree, None))

            def run(call: PlannedCall, arrays: Sequence[jax.Array]) -> list[jax.Array]:
                return self.state.start(call.plan, self.inputs_of(call, arrays))()

            driver = self._cached((fn, traced.signature), plan)
            if held is None:
                self.state.create(driver.main.plan, self.sources, None)
            results = batches.on_callers_mesh(driver.run(traced.arrays, run), self.device_mesh)
            return driver.main.tree.unflatten(results)

    def announce(self, call: str, args: tuple[Any, ...], weights: ArrayLike | None = None) -> None:
        """Raises on every process unless all are about to make the same call."""
        if not self.process_group.is_alone:
            weighted = "" if weights is None else f" weighted by {np.asarray(weights).tolist()}"
            self.process_group.agree(f"{call} on {batches.described(args)}{weighted}")

    def planned(
        self,
        key: Hashable,
        request: Callable[[], tuple[PlanRequest, PyTreeDef]],
        training: TrainingSpec | None,
    ) -> PlannedCall:
        """The cached plan for `key`. `request` traces the function, so it runs only on a miss."""
        return self._cached(key, lambda: self._fit(*request(), training))

    def _cached(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if not is_hashable(key):
            key = object()
        if key not in self.calls:
            self.calls[key] = make()
            if len(self.calls) > _PLANS_KEPT:
                self.calls.popitem(last=False)
        self.calls.move_to_end(key)
        return cast(_T, self.calls[key])

    def _fit(self, wanted: PlanRequest, tree: PyTreeDef, spec: TrainingSpec | None) -> PlannedCall:
        with user_errors("Differentiating or compiling the function"):
            hardware = typical_of(self.device_mesh.local)
            search = PlanSearch(wanted, self.config, self._executables, hardware)
            plan = search.fit(self.budgets, spec)
        if not self.process_group.is_alone:
            self.process_group.agree(f"the plan {plan.fingerprint()}")
        known = plan.work.program.constants()
        constants = [x.constant if x.is_key else np.asarray(x.constant, x.dtype) for x in known]
        return PlannedCall(plan, tree, constants)

    def inputs_of(self, call: PlannedCall, arrays: Sequence[Any]) -> list[jax.Array]:
        """Puts a call's arguments and constants on the devices, sharded as its program expects."""
        work = call.plan.work
        distinct = dict(zip(work.program.inputs, arrays, strict=True))
        replicated = self.device_mesh.sharding()
        wanted = [work.program.shardings.get(value, replicated) for value in work.fed]
        return batches.to_devices([*distinct.values(), *call.constants], wanted)


def _agreed_budgets(
    config: Config, device_mesh: DeviceMesh, process_group: ProcessGroup
) -> Budgets:
    """The smallest budgets that any process has, so that all of them make the same plan."""
    own = socket.gethostname()
    found = budgets(config, device_mesh.local, process_group.share("calls", own).count(own))
    every = map(json.loads, process_group.share("calls", json.dumps(found)))
    return Budgets(*map(min, zip(*every, strict=True)))
