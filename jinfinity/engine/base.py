"""What `Engine` and `Stream` are built on: weights in their tiers, and the plans that use them."""

import contextlib
import functools
import json
import socket
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from numpy.typing import ArrayLike

from jinfinity.compiler.cache_keys import is_hashable
from jinfinity.compiler.executables import ExecutableCache, Rewrite
from jinfinity.compiler.lazy_init import InitBudget
from jinfinity.compiler.tracing import user_errors
from jinfinity.config import Config, check_config
from jinfinity.core.boxes import BoxedArray, LazyArray, whole
from jinfinity.core.errors import Error
from jinfinity.core.interrupts import wait_for_abandoned
from jinfinity.distributed.process_group import ProcessGroup
from jinfinity.distributed.sharding import DeviceMesh, on_mesh
from jinfinity.engine import batches, modules, packing
from jinfinity.engine.arguments import arguments, marked
from jinfinity.engine.compact import in_planes
from jinfinity.engine.compact_offer import CompactOffer
from jinfinity.engine.driver import Driver
from jinfinity.engine.params import Weights
from jinfinity.engine.requests import TracedCall, forward_request
from jinfinity.memory.budgets import Budgets, budgets, largest_budgets
from jinfinity.memory.swap import check_free
from jinfinity.planning.chunks import StoragePolicy, TrainingSpec
from jinfinity.planning.hardware import typical_of
from jinfinity.planning.placement import ExecutionPlan
from jinfinity.planning.request import PlanRequest
from jinfinity.planning.search import PlanSearch
from jinfinity.runtime.state import TieredState

_PLANS_KEPT = 32
_Planned = TypeVar("_Planned")


class PlannedCall(NamedTuple):
    """A plan, and the constants that the function closed over."""

    plan: ExecutionPlan
    constants: list[jax.Array | np.ndarray]


class StreamedModel:
    """A model's weights in the tiers, with a plan for each function and shape that it has run.

    Args:
        owner: What error messages call the object that holds it: "engine" or "stream".
        rewrite: As for `ExecutableCache`.

    Attributes:
        sources: The lazy arrays from which the tiers are filled at the first call. The owner sets
            them, numbered as in `TieredState`.
        variables: The modules' variables that are passed to each call, by leaf, because steps
            change them or make keys from them. One is None while the tiers have its value.
        compact: The leaves that the tiers store as two planes. The owner sets them too.
        storage: Which leaves a first forward pass reads in place, and which may be overwritten.
        room: The device memory in which initializers may run.
        keeps_placement: Whether the next forward pass to be planned leaves the state where it is,
            if it can. Planning one sets it again.
        before_pass: Is told the plan of each forward pass, before that takes any memory.
    """

    def __init__(
        self,
        params: Any,
        config: Config,
        mesh: jax.sharding.Mesh | None,
        owner: str,
        rewrite: Rewrite | None = None,
    ) -> None:
        check_config(config)
        self.config = config
        self.device_mesh = device_mesh = DeviceMesh(mesh)
        self.process_group = ProcessGroup(device_mesh.processes)
        self.sources: dict[int, LazyArray] = {}
        self.calls: OrderedDict[Hashable, tuple[TracedCall, Any]] = OrderedDict()
        self.variables: dict[int, jax.Array | None] = {}
        self.compact: frozenset[int] = frozenset()
        self.storage = StoragePolicy()
        self.keeps_placement = True
        self.before_pass: Callable[[ExecutionPlan], None] = lambda plan: None
        self._owner = owner
        self._executables = ExecutableCache(device_mesh, rewrite=rewrite)
        with self.starting():
            self.budgets = _agreed_budgets(config, device_mesh, self.process_group)
            self._most = largest_budgets(device_mesh.local)
            self.weights = Weights(params, config, device_mesh)
            self.state = TieredState(config, self.budgets, device_mesh, self.process_group)
        stored = self.state.stored_on_device
        self.room = InitBudget(device_mesh.local[0], self.budgets.device_memory, stored)
        self._finalizer = weakref.finalize(self, self.state.close)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Wraps a constructor's checks, so that no other process waits for one that fails them."""
        try:
            with on_mesh(None):
                yield
        except BaseException:
            self.process_group.leave()
            raise

    def check_open(self) -> None:
        """Begins every call. One that was interrupted ends first, so the state is at rest."""
        wait_for_abandoned()
        if not self.state.is_open:
            raise Error(
                f"This {self._owner} is closed. Use it inside its `with` block, or make a new one."
            )

    def close(self) -> None:
        """Frees the threads, buffers and swap files."""
        self.state.close()
        self._finalizer.detach()
        self.calls.clear()
        self.variables.clear()
        self.forget_sources()

    def stored_sources(self) -> dict[int, LazyArray]:
        """The `sources` in the form in which the tiers store them."""
        return packing.packed(in_planes(self.sources, self.compact))

    def forget_sources(self) -> None:
        """Lets go of the caller's arrays, once the tiers hold the state."""
        self.sources = {}
        self.weights.forget()

    def apply(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        """Runs `fn(params, *args, **kwargs)` as a forward pass."""
        self.check_open()
        with on_mesh(None):
            # The first argument is the batch, so of its lazy arrays only weights are streamed.
            room = self.budgets.device_memory
            batch = marked(args[:1], room, keeps=lambda leaf: not isinstance(leaf, BoxedArray))
            rest = marked((*args[1:], dict(kwargs)), room)
            self.announce("apply", (batch, rest))
            batch = batches.global_batch(batch, self.device_mesh)
            given = arguments((*batch, *rest))
            if (held := self.state.plan) is None:
                # Any plan so far is on a layout whose creation failed.
                self.calls.clear()

            def plan() -> tuple[TracedCall, Driver[PlannedCall]]:
                in_batch = len(arguments(batch).arrays)
                traced = forward_request(fn, self.weights, given, in_batch, self.variables)
                wanted = replace(traced.request, storage=self.storage).with_compact(self.compact)
                if held:
                    placement = held.placement if self.keeps_placement else None
                    wanted = replace(wanted, layout=held.work.layout.own, placement=placement)
                self.keeps_placement = True
                return traced, Driver(wanted, self.budgets, self.fit)

            traced, driver = self.cached((fn, given.signature), plan)
            streamed = [leaf.source() for leaf in given.streamed]
            if held is None:
                sources = self.stored_sources()
                self.state.shield.run(lambda: self.state.create(driver.main.plan, sources, None))

            def run(call: PlannedCall, arrays: Sequence[jax.Array]) -> list[jax.Array]:
                self.before_pass(call.plan)
                inputs = self.inputs_of(call, arrays)
                return self.state.shield.run(lambda: self.state.run(call.plan, inputs, streamed))

            results = driver.run([*given.arrays, *self.variables_of(traced)], run)
            return traced.deliver(
                batches.on_callers_mesh(results, self.device_mesh), (args, dict(kwargs))
            )

    def announce(self, call: str, args: tuple[Any, ...], weights: ArrayLike | None = None) -> None:
        """Raises on every process unless all are about to make the same call."""
        if not self.process_group.is_alone:
            weighted = "" if weights is None else f" weighted by {np.asarray(weights).tolist()}"
            self.process_group.agree(f"{call} on {batches.described(args)}{weighted}")

    def cached(
        self, key: Hashable, plan: Callable[[], tuple[TracedCall, _Planned]]
    ) -> tuple[TracedCall, _Planned]:
        """What `plan` gives, which traces and plans a function, and so runs only for a new key."""
        # The structure holds the modules' attributes, such as those that `eval` sets.
        key = (key, self.weights.tree) if is_hashable(key) else object()
        if key not in self.calls:
            traced, planned = plan()
            if not self.variables.keys() >= set(traced.variables):
                # The other plans would read the new ones from the tiers.
                self.calls.clear()
                self.variables = dict.fromkeys(traced.variables) | self.variables
            self.calls[key] = traced, planned
            if len(self.calls) > _PLANS_KEPT:
                self.calls.popitem(last=False)
        self.calls.move_to_end(key)
        return self.calls[key]

    def fit(self, request: PlanRequest, training: TrainingSpec | None = None) -> PlannedCall:
        """Plans a training step, or a forward pass if `training` is None."""
        with user_errors("Differentiating or compiling the function"):
            hardware = typical_of(self.device_mesh.local)
            search = PlanSearch(request, self.config, self._executables, hardware)
            plan = search.fit(self.budgets, training, self._most)
        if not self.process_group.is_alone:
            self.process_group.agree(f"the plan {plan.fingerprint()}")
        known = plan.work.program.constants()
        constants = [x.constant if x.is_key else np.asarray(x.constant, x.dtype) for x in known]
        return PlannedCall(plan, constants)

    def offering_compact(
        self, request: PlanRequest, training: TrainingSpec
    ) -> contextlib.AbstractContextManager[None]:
        """Wraps what may refuse a step, to name `state_format="compact"` if that would fit."""
        hardware = typical_of(self.device_mesh.local)
        check_swap = functools.partial(check_free, self.state.nvme_dirs)
        offer = CompactOffer(self.config, self.budgets, self._executables, hardware, check_swap)
        return offer.on_refusal(lambda: request, lambda: training)

    def adopt_attributes(self, tree: PyTreeDef) -> None:
        """Takes over the modules' static attributes from `tree`, such as those that `eval` sets."""
        if tree != self.weights.tree and modules.differ_only_in_attributes(tree, self.weights.tree):
            self.weights.tree = tree

    def variables_of(self, traced: TracedCall) -> list[jax.Array]:
        """The current values of the variables that a call takes, replicated on the devices."""
        missing = [leaf for leaf in traced.variables if self.variables[leaf] is None]
        if missing:
            values = self.state.shield.run(lambda: list(map(self._whole_leaf, missing)))
            placed = batches.to_devices(values, [self.device_mesh.sharding()] * len(values))
            self.variables |= dict(zip(missing, placed, strict=True))
        return [cast(jax.Array, self.variables[leaf]) for leaf in traced.variables]

    def _whole_leaf(self, leaf: int) -> np.ndarray:
        like = self.weights.masters[leaf]
        if self.sources:
            return np.array(self.sources[leaf][...], like.dtype)
        return self.state.gather(leaf, whole(like.shape), like.dtype)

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
