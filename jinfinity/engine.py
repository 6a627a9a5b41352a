"""The engine."""

import functools
import json
import socket
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.multihost_utils import process_allgather

from jinfinity.batches import (
    MicroBatches,
    described,
    handed_back,
    input_shardings,
    joined,
    placed_on,
)
from jinfinity.checkpoint.fetching import Fetched
from jinfinity.checkpoint.folders import PathLike
from jinfinity.checkpoint.loading import open_checkpoint
from jinfinity.checkpoint.saving import Contents, Saver, Saving, as_json
from jinfinity.config import Config
from jinfinity.errors import Error
from jinfinity.layout import Box, LazyArray, extents, slices
from jinfinity.memory.budgets import Budgets, budgets
from jinfinity.optim.scaling import LossScale
from jinfinity.optim.updater import Updater
from jinfinity.peers import Peers
from jinfinity.planning.chunks import Division, Training
from jinfinity.planning.fitting import Fitter, Request
from jinfinity.planning.placement import Placed
from jinfinity.program.pieces import Room, pieces
from jinfinity.program.routines import Routines
from jinfinity.record import Record
from jinfinity.runtime.stats import Stats
from jinfinity.sharding import Spread, on_mesh
from jinfinity.state import Leaf, State
from jinfinity.tracing import (
    arguments,
    blaming,
    check_config,
    check_loss,
    trace_function,
    trace_loss,
    trace_training,
)
from jinfinity.weights import Source, Weights, adopted_state

_PLANS_KEPT = 32
_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def _off_mesh(method: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Hides any mesh that the caller has set. The engine names its own where it needs one."""

    @functools.wraps(method)
    def wrapped(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        with on_mesh(None):
            return method(*args, **kwargs)

    return wrapped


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
        mesh: None for the default device, or a mesh with an axis named "data". If it spans
            processes, all of them make the engine and call `step`, `apply`, `save` and `restore`
            together.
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
        check_loss(loss_fn)
        check_config(config)
        self._loss_fn, self._has_aux, self._config = loss_fn, has_aux, config
        self._spread = spread = Spread(mesh)
        self._peers = Peers(spread.processes)
        try:
            self._prepare(params, optimizer, opt_state)
        except BaseException:
            self._peers.leave()
            raise

    @_off_mesh
    def _prepare(
        self, params: Any, optimizer: optax.GradientTransformation, opt_state: Any
    ) -> None:
        config, spread = self._config, self._spread
        self._budgets = _agreed_budgets(config, spread, self._peers)
        self._weights = Weights(params, config.compute_dtype, spread)
        self._division = Division(spread, self._weights.specs, config.zero_stage)
        self._training = trace_training(optimizer, self._weights, config, self._budgets)
        self._optimizer = self._training.optimizer
        self._loss_scale = LossScale() if config.compute_dtype == "float16" else None
        self._state = State(config, self._budgets, spread, self._peers)
        self._room = Room(
            spread.local[0], self._budgets.device_memory, self._state.stored_on_device
        )
        weights = self._weights.sources(self._room)
        adopted = None if opt_state is None else adopted_state(opt_state, self._optimizer)
        # Until the first step these are the truth, and the tiers at most a copy for `apply`.
        self._sources = self._numbered(weights, adopted)
        self._fetched: Fetched | None = None
        self._record, self._saver = Record(self._weights, self._training), Saver(self._peers)
        self._updater: Updater | None = None
        self._routines = Routines(spread)
        self._plans: OrderedDict[Hashable, tuple[Placed, Any, list[Any]]] = OrderedDict()
        self._steps = self._restores = 0
        self._extra: Any = None
        self._close = weakref.finalize(self, self._state.close)

    @_off_mesh
    def step(self, batch: Any, *rest: Any, weights: Any = None) -> StepResult:
        """One update. It returns when the backward pass has; writes continue behind it.

        Args:
            batch: Split on its leading axis over devices and micro-batches.
            *rest: Further arguments of `loss_fn`, such as keys. They are not split.
            weights: How much each micro-batch counts, such as its number of counted tokens.
        """
        self._check_open()
        self._state.settle()
        config, scale = self._config, self._loss_scale
        rest = (*rest, np.float32(scale.value)) if scale else rest
        self._announce(f"step {self._steps + 1}", (batch, *rest), weights)
        batches = MicroBatches(batch, rest, config.micro_batches, weights, self._spread)
        if self._updater is None:
            # Plans made for `apply` so far are on a layout without optimizer state.
            self._plans.clear()

        def request() -> tuple[Request, Any]:
            args, held = batches.first, self._state.placed
            graph, tree = trace_loss(self._loss_fn, self._weights, args, self._has_aux, bool(scale))
            layout = held.work.layout if self._updater and held else None
            known = self._weights.names, self._division, batches.shardings, batches.shared
            return Request(graph, *known, layout), tree

        placed, tree, constants = self._plan(batches.first.signature, request, self._training)
        if self._updater is None:
            self._updater = self._create(placed)
        is_stale = config.delayed_update and self._steps > config.delayed_update_after
        inputs = self._feed(placed, batches.inputs(), constants)
        with jax.profiler.StepTraceAnnotation("step", step_num=self._steps + 1):
            wait = self._state.start(placed, inputs, is_stale=is_stale)
            self._steps += 1
            loss, aux = jax.tree.unflatten(tree, handed_back(batches.join(wait()), self._spread))
        norm, skipped = self._updater.gradient_norm, self._updater.skipped
        return StepResult(loss, aux, None if norm is None else jnp.asarray(norm), skipped)

    @_off_mesh
    def apply(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`fn(params, *args)` on the current weights, forward only. It does not alter training."""
        self._check_open()
        self._announce("apply", args)
        args = (*joined(args[:1], self._spread), *args[1:])
        traced = arguments(args)
        shardings = input_shardings(traced, len(arguments(args[:1]).arrays), self._spread)
        if self._state.placed is None:
            # Any plan so far is on a layout whose creation failed.
            self._plans.clear()

        def request() -> tuple[Request, Any]:
            graph, tree = trace_function(fn, self._weights, traced)
            held = self._state.placed
            layout, placement = (held.work.layout, held.placement) if held else (None, None)
            known = self._weights.names, self._division, shardings
            return Request(graph, *known, layout=layout, placement=placement), tree

        placed, tree, constants = self._plan((fn, traced.signature), request, None)
        if self._state.placed is None:
            self._state.create(placed, self._sources, None)
        wait = self._state.start(placed, self._feed(placed, traced.arrays, constants))
        return jax.tree.unflatten(tree, handed_back(wait(), self._spread))

    @_off_mesh
    def save(self, directory: PathLike, *, wait: bool = True, extra: Any = None) -> Saving:
        """Writes the state to `directory/<step_count>`, as an Orbax checkpoint.

        The step appears whole or not at all, and one that exists is never overwritten.

        Args:
            directory: A local or bucket path, which all processes share.
            wait: If False, it is written while training goes on. A failure is then raised by the
                handle's `result`, or else by the next `save`, `restore` or `close`.
            extra: JSON to keep with it, such as a position in the data.
        """
        self._check_open()
        self._state.settle()
        self._peers.agree(f"to save step {self._steps}")

        def contents() -> Contents:
            kept, updater, first = as_json(extra), self._updater, len(self._weights.names)
            if updater is None:
                return self._record.contents(self._steps, self._loss_scale, kept, self._sources)
            stored = self._state.snapshot()
            numbers = (first + index for index in self._optimizer.shared_state)
            shared = dict(zip(numbers, updater.shared_state, strict=True))
            return self._record.contents(self._steps, self._loss_scale, kept, shared, stored)

        # Sources are not ours to keep still, and may need the device.
        return self._saver.save(directory, contents, wait=wait or self._updater is None)

    @_off_mesh
    def restore(self, directory: PathLike, *, step: int | None = None) -> int:
        """Loads the newest complete step in `directory`, or the one named, and gives its number.

        It may have been saved on any mesh and tiers, or by plain Orbax. All of it is checked
        first, so if it is refused the engine is as it was. This also revives a stopped engine.
        """
        self._check_open()
        self._saver.finish()
        self._peers.agree("to restore")
        checkpoint = self._peers.together("calls", lambda: open_checkpoint(directory, step))
        self._peers.agree(f"to restore step {checkpoint.step}")
        stored = self._peers.together("calls", lambda: self._record.arrays(checkpoint))
        state, notes = self._state, checkpoint.notes or {}
        fetched = Fetched([*stored.values()], state.host_room(), state.nvme_dirs, self._peers)
        arrays = dict(zip(stored, fetched.arrays, strict=True))
        weights = [Source(arrays.pop(leaf), x) for leaf, x in enumerate(self._weights.masters)]
        adopted = [arrays.pop(number) for number in sorted(arrays) if number >= 0]
        sources = self._numbered(weights, adopted or None) | arrays

        with state.resetting():
            self._forget_sources()
            self._plans.clear()
            self._sources, self._fetched, self._updater = sources, fetched, None
            self._steps, self._extra = checkpoint.step, notes.get("extra")
            self._loss_scale = self._loss_scale and LossScale(**notes.get("loss_scale") or {})
            self._restores += 1
        return self._steps

    @property
    def extra(self) -> Any:
        """What was saved with the checkpoint that was last restored, or None."""
        return self._extra

    @property
    def params(self) -> Any:
        """The weights, as lazy arrays that last until the next step."""
        return self._params(gathers=False)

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
        """Waits for a running save, and frees the threads, buffers and swap files."""
        try:
            self._saver.finish()
        finally:
            self._close()
            self._plans.clear()
            self._forget_sources()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _params(self, *, gathers: bool) -> Any:
        """If it `gathers`, all processes must read the same boxes, and get the whole of them."""
        leaves = [self._leaf(*leaf, gathers) for leaf in enumerate(self._weights.masters)]
        return jax.tree.unflatten(self._weights.tree, leaves)

    def _check_open(self) -> None:
        if not self._close.alive:
            raise Error("This engine is closed. Use it inside its `with` block, or make a new one.")

    def _announce(self, call: str, args: tuple[Any, ...], weights: Any = None) -> None:
        if not self._peers.is_alone:
            weighted = "" if weights is None else f" weighted by {np.asarray(weights).tolist()}"
            self._peers.agree(f"{call} on {described(args)}{weighted}")

    def _plan(
        self, key: Hashable, request: Callable[[], tuple[Request, Any]], training: Training | None
    ) -> tuple[Placed, Any, list[Any]]:
        """A plan, the structure of its results, and its constants."""
        if not _is_hashable(key):
            key = object()
        if key not in self._plans:
            wanted, tree = request()
            with blaming("Differentiating or compiling the function"):
                fitter = Fitter(
                    wanted, self._config, self._routines, self._spread.local[0].platform
                )
                placed = fitter.fit(self._budgets, training)
            if not self._peers.is_alone:
                self._peers.agree(f"the plan {placed.fingerprint()}")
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
        shardings, whole = placed.work.program.shardings, self._spread.sharding()
        wanted = [shardings.get(value, whole) for value in placed.work.fed]
        return placed_on([*distinct.values(), *constants], wanted)

    def _create(self, placed: Placed) -> Updater:
        first = len(self._weights.names)
        shared = [
            np.array(self._sources[first + index][...], self._optimizer.init.outputs[index].dtype)
            for index in self._optimizer.shared_state
        ]
        updater = Updater(
            self._optimizer, shared, placed.work.kernels, self._loss_scale, self._peers
        )
        self._state.create(placed, self._sources, updater)
        self._forget_sources()
        return updater

    def _numbered(
        self, weights: Sequence[LazyArray], state: Sequence[LazyArray] | None
    ) -> dict[int, LazyArray]:
        state = pieces(self._optimizer.init, weights, self._room) if state is None else state
        return dict(enumerate([*weights, *state]))

    def _forget_sources(self) -> None:
        if self._fetched:
            self._fetched.close()
        self._sources, self._fetched = {}, None
        self._weights.forget()

    def _leaf(self, index: int, like: Any, gathers: bool = False) -> Leaf:
        self._check_open()
        age = self._steps, self._restores
        read = functools.partial(self._read, index, like.dtype, gathers)
        return Leaf(like, read, lambda: self._close.alive and (self._steps, self._restores) == age)

    @_off_mesh
    def _read(self, index: int, dtype: Any, gathers: bool, box: Box) -> np.ndarray:
        if self._updater is None:
            self._state.settle()
            return np.array(self._sources[index][slices(box)], dtype)
        shared, leaf = self._optimizer.shared_state, index - len(self._weights.names)
        if leaf in shared:
            self._state.finish()
            return np.array(self._updater.shared_state[shared.index(leaf)][slices(box)])
        result = np.zeros(extents(box), dtype)
        is_whole = self._state.read(index, box, result)
        if gathers and not self._peers.is_alone:
            self._peers.agree(f"to read {box} of leaf {index}")
            # Every element is zero or its true bits, on each process.
            parts = process_allgather(result.reshape(-1).view(np.uint8))
            return np.bitwise_or.reduce(parts).view(dtype).reshape(result.shape)
        if not is_whole:
            raise Error(
                f"Other processes hold part of {list(box)} of this leaf. Read only this process's "
                "shards, or have all processes compute what you need with engine.apply."
            )
        return result


def _agreed_budgets(config: Config, spread: Spread, peers: Peers) -> Budgets:
    """The least of all processes', so that they make the same plan."""
    own = socket.gethostname()
    found = budgets(config, spread.local, peers.share("calls", own).count(own))
    every = map(json.loads, peers.share("calls", json.dumps(found)))
    return Budgets(*map(min, zip(*every, strict=True)))


def _is_hashable(key: object) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True
