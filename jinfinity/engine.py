"""The engine, and the plan that it would follow."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jinfinity.batches import MicroBatches
from jinfinity.config import Config
from jinfinity.errors import Error
from jinfinity.layout import Box, LazyArray, slices
from jinfinity.memory.budgets import budgets
from jinfinity.optim.scaling import LossScale
from jinfinity.optim.updater import Updater
from jinfinity.planning.chunks import Training
from jinfinity.planning.fitting import Fitter, Request
from jinfinity.planning.placement import Placed
from jinfinity.planning.report import Plan, report
from jinfinity.program.graph import uncollected
from jinfinity.program.pieces import Room, pieces
from jinfinity.program.routines import Routines
from jinfinity.runtime.stats import Stats
from jinfinity.state import Leaf, State
from jinfinity.tracing import (
    Weights,
    adopted_state,
    arguments,
    blaming,
    check_config,
    trace_function,
    trace_loss,
    trace_training,
)

_PLANS_KEPT = 32


@dataclass(frozen=True)
class StepResult:
    """What a step gives back.

    Attributes:
        loss: A scalar array.
        aux: The second result of `loss_fn` if `has_aux`, and otherwise None.
        grad_norm: The global norm before clipping, if the optimizer or float16 needs it.
        skipped: Whether a float16 gradient overflowed, so that the step changed no state.
    """

    loss: jax.Array
    aux: Any
    grad_norm: jax.Array | None
    skipped: bool


class Engine:
    """Trains a model whose weights and optimizer state are streamed through the device.

    The constructor only validates; state is created at first use. Use an engine from one thread.

    Args:
        loss_fn: `loss_fn(params, batch, *rest)` gives a scalar, or `(scalar, aux)` if `has_aux`.
        params: A pytree of arrays or lazy arrays, which are never written; or a function of no
            arguments that returns one, which is traced and then run piece by piece.
        optimizer: An optax transformation.
        config: Budgets and tiers.
        mesh: None for the default device, or a mesh of one device.
        opt_state: The optimizer state to start from, in place of `optimizer.init(params)`.

    Example:
        config = Config(device_memory="16GiB", host_memory="48GiB", nvme_dir="/mnt/nvme")
        with Engine(loss_fn, lambda: model.init(key, tokens), optax.adamw(3e-4), config) as engine:
            for batch in batches:
                print(engine.step(batch).loss)
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        params: Any,
        optimizer: optax.GradientTransformation,
        config: Config = Config(),  # noqa: B008
        *,
        has_aux: bool = False,
        mesh: jax.sharding.Mesh | None = None,
        opt_state: Any = None,
    ) -> None:
        _check_arguments(loss_fn, config)
        self._loss_fn, self._has_aux, self._config = loss_fn, has_aux, config
        self._device = _device(mesh)
        self._budgets = budgets(config, self._device)
        self._weights = Weights(params, config.compute_dtype)
        self._training = trace_training(optimizer, self._weights, config, self._budgets)
        self._optimizer = self._training.optimizer
        self._loss_scale = LossScale() if config.compute_dtype == "float16" else None
        self._state = State(config, self._budgets, self._device)
        room = Room(self._device, self._budgets.device_memory, self._state.stored_on_device)
        weights = self._weights.sources(room)
        if opt_state is None:
            state: Sequence[LazyArray] = pieces(self._optimizer.init, weights, room)
        else:
            state = adopted_state(opt_state, self._optimizer)
        # Until the first step these are the truth, and the tiers at most a copy for `apply`.
        self._sources: Sequence[LazyArray] = [*weights, *state]
        self._updater: Updater | None = None
        self._routines = Routines(self._device)
        self._plans: OrderedDict[Hashable, tuple[Placed, Any, list[Any]]] = OrderedDict()
        self._steps = 0
        self._close = weakref.finalize(self, self._state.close)

    def step(self, batch: Any, *rest: Any, weights: Any = None) -> StepResult:
        """One update. It returns when the backward pass has; writes continue behind it.

        Args:
            batch: Split on its leading axis over the micro-batches.
            *rest: Further arguments of `loss_fn`, such as keys. They are not split.
            weights: How much each micro-batch counts, such as its number of counted tokens.
        """
        self._check_open()
        self._state.settle()
        config, scale = self._config, self._loss_scale
        rest = (*rest, np.float32(scale.value)) if scale else rest
        batches = MicroBatches(batch, rest, config.micro_batches, weights)
        if self._updater is None:
            # Plans made for `apply` so far are on a layout without optimizer state.
            self._plans.clear()

        def request() -> tuple[Request, Any]:
            args, held = batches.first, self._state.placed
            graph, tree = trace_loss(self._loss_fn, self._weights, args, self._has_aux, bool(scale))
            layout = held.work.layout if self._updater and held else None
            return Request(graph, self._weights.names, batches.shared, layout), tree

        placed, tree, constants = self._plan(batches.first.signature, request, self._training)
        if self._updater is None:
            self._updater = self._create(placed)
        is_stale = config.delayed_update and self._steps > config.delayed_update_after
        inputs = self._feed(placed, batches.inputs(), constants)
        wait = self._state.start(placed, inputs, is_stale=is_stale)
        self._steps += 1
        loss, aux = jax.tree.unflatten(tree, batches.join(wait()))
        norm, skipped = self._updater.gradient_norm, self._updater.skipped
        return StepResult(loss, aux, None if norm is None else jnp.asarray(norm), skipped)

    def apply(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`fn(params, *args)` on the current weights, forward only. It does not alter training."""
        self._check_open()
        traced = arguments(args)
        if self._state.placed is None:
            # Any plan so far is on a layout whose creation failed.
            self._plans.clear()

        def request() -> tuple[Request, Any]:
            graph, tree = trace_function(fn, self._weights, traced)
            held = self._state.placed
            layout, placement = (held.work.layout, held.placement) if held else (None, None)
            return Request(graph, self._weights.names, layout=layout, placement=placement), tree

        placed, tree, constants = self._plan((fn, traced.signature), request, None)
        if self._state.placed is None:
            self._state.create(placed, self._sources, None)
        wait = self._state.start(placed, self._feed(placed, traced.arrays, constants))
        return jax.tree.unflatten(tree, wait())

    @property
    def params(self) -> Any:
        """The weights, as lazy arrays that last until the next step."""
        leaves = [self._leaf(index, like) for index, like in enumerate(self._weights.masters)]
        return jax.tree.unflatten(self._weights.tree, leaves)

    @property
    def opt_state(self) -> Any:
        """The optimizer's state, as lazy arrays that last until the next step."""
        likes = enumerate(self._optimizer.init.outputs, len(self._weights.names))
        leaves = self._optimizer.keys.wrap(self._leaf(*like) for like in likes)
        return jax.tree.unflatten(self._optimizer.state_tree, leaves)

    @property
    def step_count(self) -> int:
        return self._steps

    def stats(self) -> Stats:
        """Time, stalls, traffic and peak use so far. It does not wait for writes in flight."""
        return self._state.stats(self._steps, self._loss_scale.value if self._loss_scale else None)

    def close(self) -> None:
        """Frees the threads, buffers and swap files. The state is lost."""
        self._close()
        self._plans.clear()
        self._sources = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if not self._close.alive:
            raise Error("This engine is closed. Use it inside its `with` block, or make a new one.")

    def _plan(
        self, key: Hashable, request: Callable[[], tuple[Request, Any]], training: Training | None
    ) -> tuple[Placed, Any, list[Any]]:
        """A plan, the structure of its results, and its constants."""
        if not _is_hashable(key):
            key = object()
        if key not in self._plans:
            wanted, tree = request()
            with blaming("Differentiating or compiling the function"):
                placed = Fitter(wanted, self._config, self._routines).fit(self._budgets, training)
            values = placed.work.program.constants()
            constants = [
                x.constant if x.is_key else np.asarray(x.constant, x.dtype) for x in values
            ]
            self._plans[key] = placed, tree, constants
            if len(self._plans) > _PLANS_KEPT:
                self._plans.popitem(last=False)
        self._plans.move_to_end(key)
        return self._plans[key]

    def _feed(self, placed: Placed, inputs: Sequence[Any], constants: Sequence[Any]) -> list[Any]:
        distinct = dict(zip(placed.work.program.inputs, inputs, strict=True))
        return list(jax.device_put([*distinct.values(), *constants], self._device))

    def _create(self, placed: Placed) -> Updater:
        first = len(self._weights.names)
        shared = [
            np.array(self._sources[first + index][...], self._optimizer.init.outputs[index].dtype)
            for index in self._optimizer.shared_state
        ]
        updater = Updater(self._optimizer, shared, placed.work.kernels, self._loss_scale)
        self._state.create(placed, self._sources, updater)
        self._sources = ()
        self._weights.forget()
        return updater

    def _leaf(self, index: int, like: Any) -> Leaf:
        self._check_open()
        steps = self._steps
        read = functools.partial(self._read, index, like.dtype)
        return Leaf(like, read, lambda: self._close.alive and self._steps == steps)

    def _read(self, index: int, dtype: Any, box: Box) -> np.ndarray:
        if self._updater is None:
            return np.array(self._sources[index][slices(box)], dtype)
        shared, leaf = self._optimizer.shared_state, index - len(self._weights.names)
        if leaf in shared:
            self._state.finish()
            return np.array(self._updater.shared_state[shared.index(leaf)][slices(box)])
        return self._state.read(index, box, dtype)


@uncollected()
def plan(
    loss_fn: Callable[..., Any],
    params: Any,
    optimizer: optax.GradientTransformation,
    config: Config,
    batch: Any,
    *rest: Any,
    has_aux: bool = False,
    mesh: jax.sharding.Mesh | None = None,
) -> Plan:
    """What an `Engine` would do for steps like this one. It allocates nothing.

    `params` and the batch may be `jax.ShapeDtypeStruct`s, and this machine need not have the room.
    Raises `BudgetError` if the step does not fit `config`.
    """
    _check_arguments(loss_fn, config)
    device, weights = _device(mesh), Weights(params, config.compute_dtype)
    limits, is_scaled = budgets(config, device), config.compute_dtype == "float16"
    batches = MicroBatches(batch, (*rest, *[np.float32(1)] * is_scaled), config.micro_batches, None)
    graph, _ = trace_loss(loss_fn, weights, batches.first, has_aux, is_scaled)
    request = Request(graph, weights.names, batches.shared)
    fitter = Fitter(request, config, Routines(device, will_run=False))
    fitter.anticipate(limits)
    training = trace_training(optimizer, weights, config, limits)
    with blaming("Differentiating or compiling the function"):
        placed = fitter.fit(limits, training)
    return report(placed, limits, weights.names)


def _check_arguments(loss_fn: object, config: object) -> None:
    if not callable(loss_fn):
        raise Error(f"loss_fn is a {type(loss_fn).__name__}. Pass a function of (params, batch).")
    check_config(config)


def _device(mesh: jax.sharding.Mesh | None) -> Any:
    if mesh is None:
        return jax.local_devices()[0]
    if mesh.size != 1:
        raise Error(
            f"The mesh has {mesh.size} devices, but the engine runs on one. Pass mesh=None."
        )
    return mesh.devices.flat[0]


def _is_hashable(key: object) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True
