"""The default form of `offload`, whose optax state is a handle to a store on the host."""

import contextlib
import secrets
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import io_callback

from jinfinity.checkpoint.folders import PathLike
from jinfinity.checkpoint.loading import Checkpoint, MismatchError, open_checkpoint
from jinfinity.checkpoint.saving import Checkpointer, Contents, Saving
from jinfinity.compiler.tracing import abstract
from jinfinity.config import Config
from jinfinity.core.errors import Error
from jinfinity.distributed.process_group import ProcessGroup
from jinfinity.offloading import checkpointing, rollbacks
from jinfinity.offloading.backends import CallbackBackend
from jinfinity.offloading.shard_index import ShardIndex
from jinfinity.offloading.stores import StateStores
from jinfinity.offloading.transformation import Transformation, as_arrays, sharding_of
from jinfinity.offloading.update import Arrays, Operands, Specs, step
from jinfinity.optim.program import OptimizerProgram


class _Fields(NamedTuple):
    store: jax.Array
    version: jax.Array
    inner: Any


class Handle(_Fields):
    """The optax state of `offload`: a reference to the real state, which is not on the device.

    Attributes:
        store: The random id of the store that holds the state. Each `init` draws a new one.
        version: The number of updates so far, by which a stale handle is recognised.
        inner: The optimizer's own state, with None for each leaf that is in the store. Step counts
            and injected hyperparameters remain here.
    """

    __slots__ = ()

    def __new__(cls, store: jax.Array, version: jax.Array, inner: Any) -> Self:
        # Mapping a function over two states ends here, with the results.
        rollbacks.check_version(version)
        return super().__new__(cls, store, version, inner)


class HandleTransformation(Transformation):
    """Keeps the state in `StateStores`, and updates it through host callbacks."""

    _has_kernel = True

    def __init__(self, optimizer: optax.GradientTransformation, config: Config) -> None:
        super().__init__(optimizer, config)
        self._stores = StateStores(config, self._host_memory)
        self._process_group = ProcessGroup(range(jax.process_count()))
        self._checkpointer = Checkpointer(self._process_group)
        # Under jit, a mesh with automatic axes does not tell how an array is sharded.
        self._specs: dict[Hashable, Specs] = {}
        self._initialised: dict[Hashable, OptimizerProgram] = {}

    def init(self, params: Any) -> Handle:
        params = as_arrays(params)
        program = self._program(params, params)
        weights = jax.tree.leaves(params)
        need = program.state_bytes // jax.process_count()
        self._stores.tables.check_fit(need, 0, is_new=True)
        specs = [getattr(sharding_of(x), "spec", None) for x in weights]
        self._specs.setdefault(tuple(map(abstract, weights)), specs)
        shared = program.init.of(program.init.outputs[index] for index in program.shared_state)
        self._initialised[program.state_tree, tuple(map(abstract, weights))] = program
        return Handle(_new_store(), jnp.zeros((), np.int32), _inner(program, shared(*weights)))

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        _check_handle(state)
        if not isinstance(state.version, jax.core.Tracer):
            # From a callback, the error would arrive late and wrapped in one of JAX's.
            self._stores.check(int(state.store), int(state.version))
        updates, new = super().update(updates, state, params, **extra)
        rollbacks.note_update(state.version, new.version)
        return updates, new

    def save(self, state: Any, directory: PathLike, *, wait: bool) -> Saving:
        _check_handle(state)
        store, version, inner = jax.tree.map(np.asarray, state)
        self._process_group.agree(f"to save step {version}")

        def contents() -> Contents:
            return self._stores.contents(int(store), int(version), inner, self._process_group)

        return self._checkpointer.save(directory, contents, wait=wait)

    def restore(self, directory: PathLike, step: int | None) -> Handle:
        self._checkpointer.finish()
        _wait_for_steps()
        group = self._process_group
        group.agree("to restore")
        checkpoint, program = group.together("calls", lambda: self._open(directory, step))
        group.agree(f"to restore step {checkpoint.step}")
        restored = checkpointing.RestoredState(checkpoint, self._stores.tables, group)
        store = restored.notes["store"]
        self._stores.restore(store, restored)
        shared = tuple(map(jnp.asarray, restored.shared))
        inner = shared if program is None else _inner(program, shared)
        return Handle(jnp.int32(store), jnp.int32(checkpoint.step), inner)

    def close(self) -> None:
        try:
            self._checkpointer.finish()
        finally:
            _wait_for_steps()
            self._stores.close()
            self._process_group.leave()

    def _open(
        self, directory: PathLike, step: int | None
    ) -> tuple[Checkpoint, OptimizerProgram | None]:
        """Opens a checkpoint, and finds the program of any earlier `init` that matches it."""
        checkpoint, failure = open_checkpoint(directory, step), None
        notes = checkpointing.open_notes(checkpoint, is_delayed=self._config.delayed_update)
        for program in self._initialised.values():
            try:
                checkpointing.check(checkpoint, program, notes["copies"])
                return checkpoint, program
            except MismatchError as error:
                failure = error
        if failure and not notes["copies"]:
            raise failure
        return checkpoint, None

    def _step(self, operands: Operands, state: Handle) -> tuple[Arrays, Handle]:
        config = self._config
        known = self._specs.get(tuple(map(abstract, operands.weights)), operands.specs)
        specs = [x if x is not None else y for x, y in zip(operands.specs, known, strict=True)]
        shard_index = ShardIndex(operands._replace(specs=specs), is_delayed=config.delayed_update)
        token = jnp.stack([state.store, state.version, jnp.int32(0)])
        backend = CallbackBackend(self._stores, token, shard_index, operands.weights)
        is_delayed = state.version >= config.delayed_update_after if config.delayed_update else None
        shared, tree = jax.tree.flatten(state.inner)
        if len(shared) != len(operands.program.shared_state):
            raise Error("The state is that of another optimizer. Pass what this one has made.")
        updates, shared = step(operands, backend, shared, is_delayed)
        backend.finish()
        token, updates = jax.lax.optimization_barrier((backend.token, updates))
        return updates, Handle(token[0], token[1] + 1, jax.tree.unflatten(tree, shared))


def _check_handle(state: Any) -> None:
    if not isinstance(state, Handle):
        raise Error(
            f"The state is a {type(state).__name__}, not what this offloaded optimizer's init "
            "returns. Pass that, or use offload(..., pure=True), which keeps optax's own state."
        )


def _inner(program: OptimizerProgram, shared: Arrays) -> optax.OptState:
    """Builds `Handle.inner` from the leaves of the state that belong to no weight."""
    leaves = dict(zip(program.shared_state, shared, strict=True))
    state = program.state_tree.unflatten(map(leaves.get, range(len(program.init.outputs))))
    return jax.tree.map(
        lambda x: jnp.array(x) if jax.tree.leaves(x) else None,
        state,
        is_leaf=lambda x: x is not state and not jax.tree.leaves(x),
    )


def _wait_for_steps() -> None:
    """Waits for running steps, which need their store. Whoever awaits them gets their errors."""
    with contextlib.suppress(Exception):
        jax.effects_barrier()


def _new_store() -> jax.Array:
    """Draws a store's id. The store itself is made by the first update."""

    def draw() -> np.int32:
        return np.int32(secrets.randbits(31))

    if not isinstance(jax.lax.optimization_barrier(np.int32(0)), jax.core.Tracer):
        return jnp.asarray(draw())
    # With a callback, each run of a jitted init gets a new id, and eval_shape draws none.
    return io_callback(draw, jax.ShapeDtypeStruct((), np.int32))
