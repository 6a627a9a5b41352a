"""`Engine`: the training step, and saving, restoring and reading its state."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.multihost_utils import process_allgather
from jax.tree_util import PyTreeDef
from numpy.typing import ArrayLike, DTypeLike

from jinfinity.checkpoint.fetching import Fetched
from jinfinity.checkpoint.folders import PathLike
from jinfinity.checkpoint.loading import open_checkpoint
from jinfinity.checkpoint.saving import Checkpointer, Contents, Saving, as_json
from jinfinity.compiler.graph import Value
from jinfinity.compiler.lazy_init import lazy_outputs
from jinfinity.config import Config
from jinfinity.core.boxes import Box, LazyArray, extents, slices
from jinfinity.core.errors import Error
from jinfinity.core.platforms import check_cpu_backend
from jinfinity.distributed.sharding import on_mesh
from jinfinity.engine import packing
from jinfinity.engine.base import StreamedModel
from jinfinity.engine.batches import MicroBatches, on_callers_mesh
from jinfinity.engine.checkpointing import CheckpointItems
from jinfinity.engine.params import CallerArray, adopted_state
from jinfinity.engine.requests import Loss, step_request, trace_training
from jinfinity.optim.scaling import LossScale
from jinfinity.planning.placement import ExecutionPlan
from jinfinity.planning.search import PlanRequest
from jinfinity.runtime.state import StateLeaf
from jinfinity.runtime.stats import Stats
from jinfinity.runtime.updater import Updater


@contextlib.contextmanager
def _off_mesh() -> Iterator[None]:
    """Hides any mesh that the caller has set. The engine sets its own where it needs one."""
    with on_mesh(None):
        yield


@dataclasses.dataclass(frozen=True)
class StepResult:
    """What `Engine.step` returns.

    Attributes:
        loss: The loss before the update, as a scalar array.
        aux: The second result of `loss_fn` if `has_aux`, and otherwise None.
        grad_norm: The gradient's global norm before clipping, if the optimizer or float16 needs it.
        skipped: Whether a float16 gradient overflowed, so that the step changed no state.

    Example:
        result = engine.step(batch)
        print(float(result.loss), result.grad_norm)
    """

    loss: jax.Array
    aux: Any
    grad_norm: jax.Array | None
    skipped: bool


class Engine:
    """Trains a model whose weights and optimizer state are streamed through the device.

    The constructor only checks its arguments, and the state is created at first use. Use an engine
    from one thread, and close it or use it in a `with` block.

    Args:
        loss_fn: `loss_fn(params, batch, *rest)` gives a scalar, or `(scalar, aux)` if `has_aux`.
        params: A pytree of arrays or lazy arrays, which are never written. It may also be a
            function of no arguments that returns one, which is traced and then run piece by piece,
            so that the weights never have to fit in memory.
        optimizer: An optax transformation.
        config: The memory budgets and tiers.
        has_aux: Whether `loss_fn` returns a pair, as for `jax.value_and_grad`.
        mesh: A mesh with an axis named "data", or None for the default device. If it spans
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
        self._loss = Loss(loss_fn, has_aux)
        check_cpu_backend()
        self._model = model = StreamedModel(params, config, mesh, "engine")
        self._state = model.state
        self._weights = model.weights
        with model.starting():
            self._training = trace_training(optimizer, model.weights, config, model.budgets)
            self._optimizer = self._training.optimizer
            weights = model.weights.sources(model.room)
            adopted = None if opt_state is None else adopted_state(opt_state, self._optimizer)
            # Until the first step these are the truth, and the tiers at most a copy for `apply`.
            model.sources = self._numbered(weights, adopted)
        self._loss_scale = LossScale() if config.compute_dtype == "float16" else None
        self._items = CheckpointItems(model.weights, self._training)
        self._checkpointer = Checkpointer(model.process_group)
        self._fetched: Fetched | None = None
        self._updater: Updater | None = None
        self._steps = self._restores = 0
        self._extra: Any = None

    @_off_mesh()
    def step(self, batch: Any, *rest: Any, weights: ArrayLike | None = None) -> StepResult:
        """Takes one optimizer step. The last writes go on in the background after it returns.

        Args:
            batch: A pytree of arrays, split on their leading axis over devices and micro-batches.
            *rest: Further arguments of `loss_fn`, such as random keys. They are not split.
            weights: How much each micro-batch counts, such as its number of counted tokens.

        Example:
            loss = engine.step({"x": x, "y": y}, jax.random.key(engine.step_count)).loss
        """
        model, config = self._model, self._model.config
        model.check_open()
        self._state.settle()
        model.announce(f"step {self._steps + 1}", (batch, *rest), weights)
        scale = self._loss_scale.value if self._loss_scale else 1
        batches = MicroBatches(batch, rest, config, model.device_mesh, weights, scale)
        if self._updater is None:
            # Plans made for `apply` so far are on a layout without optimizer state.
            model.calls.clear()

        def request() -> tuple[PlanRequest, PyTreeDef]:
            wanted, tree = step_request(self._loss, self._weights, batches)
            held = self._state.plan if self._updater else None
            return dataclasses.replace(wanted, layout=held.work.layout if held else None), tree

        call = model.planned(batches.first.signature, request, self._training)
        if self._updater is None:
            self._updater = self._create(call.plan)
        is_stale = config.delayed_update and self._steps > config.delayed_update_after
        inputs = model.inputs_of(call, batches.inputs())
        with jax.profiler.StepTraceAnnotation("step", step_num=self._steps + 1):
            wait = self._state.start(call.plan, inputs, is_stale=is_stale)
            self._steps += 1
            results = on_callers_mesh(batches.join(wait()), model.device_mesh)
        loss, aux = call.tree.unflatten(results)
        norm, skipped = self._updater.gradient_norm, self._updater.skipped
        return StepResult(loss, aux, None if norm is None else jnp.asarray(norm), skipped)

    def apply(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Computes `fn(params, *args)` on the current weights. It does not alter training.

        Args:
            fn: A function that works under `jax.jit`. Pass the same one each time to plan it once.
            *args: Its arguments. The first is split over the devices, like a batch.

        Example:
            logits = engine.apply(model.apply, tokens)
        """
        return self._model.apply(fn, args)

    @_off_mesh()
    def save(self, directory: PathLike, *, wait: bool = True, extra: Any = None) -> Saving:
        """Writes the state to `directory/<step_count>`, as an Orbax checkpoint.

        The checkpoint appears whole or not at all, and one that exists is never overwritten.

        Args:
            directory: A local or bucket path, which all processes share.
            wait: If False, the checkpoint is written while training goes on. A failure is then
                raised by the handle's `result`, or else by the next `save`, `restore` or `close`.
            extra: JSON data to keep with it, such as a position in the training data.

        Example:
            engine.save("checkpoints", wait=False, extra={"epoch": 3})
        """
        self._model.check_open()
        self._state.settle()
        self._model.process_group.agree(f"to save step {self._steps}")

        def contents() -> Contents:
            notes = self._steps, self._loss_scale, as_json(extra)
            if self._updater is None:
                return self._items.contents(*notes, self._model.sources)
            stored = self._state.snapshot()
            numbers = (len(self._weights.names) + index for index in self._optimizer.shared_state)
            shared = dict(zip(numbers, self._updater.shared_state, strict=True))
            return self._items.contents(*notes, shared, stored)

        # The caller may change the sources afterwards, and reading them may need the device.
        return self._checkpointer.save(directory, contents, wait=wait or self._updater is None)

    @_off_mesh()
    def restore(self, directory: PathLike, *, step: int | None = None) -> int:
        """Loads a checkpoint and returns its step. This also revives an engine that has stopped.

        The checkpoint may have been saved on any mesh and tiers, or by plain Orbax. All of it is
        checked first, so the engine is unchanged if it is refused.

        Args:
            directory: The path that was given to `save`.
            step: The step to load. By default it is the newest complete one.

        Example:
            first_step = engine.restore("checkpoints")
        """
        model, group = self._model, self._model.process_group
        model.check_open()
        self._checkpointer.finish()
        group.agree("to restore")
        checkpoint = group.together("calls", lambda: open_checkpoint(directory, step))
        group.agree(f"to restore step {checkpoint.step}")
        stored = group.together("calls", lambda: self._items.arrays(checkpoint))
        notes = checkpoint.notes or {}
        fetched = Fetched([*stored.values()], self._state.host_room(), self._state.nvme_dirs, group)
        arrays = dict(zip(stored, fetched.arrays, strict=True))
        weights = [CallerArray(arrays.pop(leaf), x) for leaf, x in enumerate(self._weights.masters)]
        adopted = [arrays.pop(number) for number in sorted(arrays) if number >= 0]
        sources = self._numbered(weights, adopted or None) | arrays

        with self._state.resetting():
            self._forget_sources()
            model.calls.clear()
            model.sources, self._fetched = sources, fetched
            self._updater = None
            self._steps, self._extra = checkpoint.step, notes.get("extra")
            self._loss_scale = self._loss_scale and LossScale(**notes.get("loss_scale") or {})
            self._restores += 1
        return self._steps

    @property
    def extra(self) -> Any:
        """The `extra` data of the checkpoint that was last restored, or None."""
        return self._extra

    @property
    def params(self) -> Any:
        """The weights, as lazy arrays that are valid until the next step."""
        return self._params(gathers=False)

    @property
    def opt_state(self) -> Any:
        """The optimizer's state, as lazy arrays that are valid until the next step."""
        likes = enumerate(self._optimizer.init.outputs, len(self._weights.names))
        leaves = self._optimizer.keys.wrap(self._leaf(*like) for like in likes)
        return jax.tree.unflatten(self._optimizer.state_tree, leaves)

    @property
    def step_count(self) -> int:
        """The number of steps taken, including those before a restored checkpoint."""
        return self._steps

    def stats(self) -> Stats:
        """The time, stalls, traffic and peak memory so far. It does not wait for pending writes."""
        return self._state.stats(self._steps, self._loss_scale.value if self._loss_scale else None)

    def close(self) -> None:
        """Waits for a running save, and frees the threads, buffers and swap files."""
        try:
            self._checkpointer.finish()
        finally:
            self._model.close()
            self._forget_sources()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _params(self, *, gathers: bool) -> Any:
        leaves = [self._leaf(*leaf, gathers) for leaf in enumerate(self._weights.masters)]
        return jax.tree.unflatten(self._weights.tree, leaves)

    def _create(self, plan: ExecutionPlan) -> Updater:
        """Fills the tiers for the first step."""
        model, first = self._model, len(self._weights.names)
        shared = [
            np.array(model.sources[first + index][...], self._optimizer.init.outputs[index].dtype)
            for index in self._optimizer.shared_state
        ]
        updater = Updater(
            self._optimizer, shared, plan.work.kernels, self._loss_scale, model.process_group
        )
        self._state.create(plan, packing.packed(model.sources), updater)
        self._forget_sources()
        return updater

    def _numbered(
        self, weights: Sequence[LazyArray], state: Sequence[LazyArray] | None
    ) -> dict[int, LazyArray]:
        """Numbers the weights and then the optimizer's state, which is initialized if None."""
        if state is None:
            state = lazy_outputs(self._optimizer.init, weights, self._model.room)
        return dict(enumerate([*weights, *state]))

    def _forget_sources(self) -> None:
        if self._fetched:
            self._fetched.close()
        self._fetched = None
        self._model.forget_sources()

    def _leaf(
        self, index: int, like: Value | jax.ShapeDtypeStruct, gathers: bool = False
    ) -> StateLeaf:
        self._model.check_open()
        age = self._steps, self._restores
        read = functools.partial(self._read, index, like.dtype, gathers)
        return StateLeaf(
            like, read, lambda: self._model.is_open and (self._steps, self._restores) == age
        )

    @_off_mesh()
    def _read(self, index: int, dtype: DTypeLike, gathers: bool, box: Box) -> np.ndarray:
        if self._updater is None:
            self._state.settle()
            return np.array(self._model.sources[index][slices(box)], dtype)
        if packing.is_packed(dtype):
            read = functools.partial(self._read, index, np.uint8, gathers)
            return packing.read_values(read, dtype, box)
        shared, leaf = self._optimizer.shared_state, index - len(self._weights.names)
        if leaf in shared:
            self._state.finish()
            return np.array(self._updater.shared_state[shared.index(leaf)][slices(box)])
        result = np.zeros(extents(box), dtype)
        is_whole = self._state.read(index, box, result)
        if gathers and not self._model.process_group.is_alone:
            self._model.process_group.agree(f"to read {box} of leaf {index}")
            # Every element is zero or its true bits, on each process.
            parts = process_allgather(result.reshape(-1).view(np.uint8))
            return np.bitwise_or.reduce(parts).view(dtype).reshape(result.shape)
        if not is_whole:
            raise Error(
                f"Other processes hold part of {list(box)} of this leaf. Read only this process's "
                "shards, or have all processes compute what you need with engine.apply."
            )
        return result


def gathered_params(engine: Engine) -> Any:
    """The weights as lazy arrays that all-gather. All processes must read the same boxes."""
    return engine._params(gathers=True)  # noqa: SLF001
