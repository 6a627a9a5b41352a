"""The transformation whose optax state is a handle to a store."""

import contextlib
import secrets
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import io_callback
from jax.sharding import AbstractMesh

from jinfinity.config import Config
from jinfinity.errors import Error
from jinfinity.offloading.homes import Stored
from jinfinity.offloading.stepping import Arrays, buckets, step
from jinfinity.offloading.stores import Stores
from jinfinity.offloading.transformation import (
    Specs,
    Transformation,
    as_arrays,
    offloaded_bytes,
    sharding_of,
)
from jinfinity.program.optimizer import OptimizerProgram
from jinfinity.tracing import abstract


class Handle(NamedTuple):
    """The optax state of `offload`.

    Attributes:
        inner: The optimizer's own state, with None for all that is in the store.
    """

    store: jax.Array
    version: jax.Array
    inner: Any


class Handled(Transformation):
    def __init__(self, optimizer: optax.GradientTransformation, config: Config) -> None:
        super().__init__(optimizer, config)
        self._stores = Stores(config, self._host_memory)
        # Under jit, a mesh with automatic axes does not tell how an array is sharded.
        self._specs: dict[Hashable, Specs] = {}

    def init(self, params: Any) -> Handle:
        params = as_arrays(params)
        program, weights = self._program(params, params), jax.tree.leaves(params)
        need = offloaded_bytes(program) // jax.process_count()
        self._stores.shelves.check_fit(need, 0, is_new=True)
        specs = [getattr(sharding_of(x), "spec", None) for x in weights]
        self._specs.setdefault(tuple(map(abstract, weights)), specs)
        shared = program.init.of(program.init.outputs[index] for index in program.shared_state)
        leaves = dict(zip(program.shared_state, shared(*weights), strict=True))
        state = program.state_tree.unflatten(map(leaves.get, range(len(program.init.outputs))))
        inner = jax.tree.map(
            lambda x: jnp.array(x) if jax.tree.leaves(x) else None,
            state,
            is_leaf=lambda x: x is not state and not jax.tree.leaves(x),
        )
        return Handle(_new_store(), jnp.zeros((), np.int32), inner)

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if not isinstance(state, Handle):
            raise Error(
                f"The state is a {type(state).__name__}, not what this offloaded optimizer's init "
                "returns. Pass that, or use offload(..., pure=True), which keeps optax's own state."
            )
        if not isinstance(state.version, jax.core.Tracer):
            # From a callback, the error would arrive late and wrapped in one of JAX's.
            self._stores.check(int(state.store), int(state.version))
        return super().update(updates, state, params, **extra)

    def close(self) -> None:
        # Steps that are still running need the store. Their errors are for whoever waits for them.
        with contextlib.suppress(Exception):
            jax.effects_barrier()
        self._stores.close()

    def _step(
        self,
        program: OptimizerProgram,
        gradients: Arrays,
        state: Handle,
        weights: Arrays,
        mesh: AbstractMesh,
        specs: Specs,
    ) -> tuple[Arrays, Handle]:
        config, order = self._config, buckets(program, self._bucket_bytes, has_kernel=True)
        known = self._specs.get(tuple(map(abstract, weights)), specs)
        specs = [x if x is not None else y for x, y in zip(specs, known, strict=True)]
        token = jnp.stack([state.store, state.version, jnp.int32(0)])
        home = Stored(
            self._stores,
            token,
            program,
            order,
            weights,
            mesh,
            specs,
            is_delayed=config.delayed_update,
        )
        is_late = state.version >= config.delayed_update_after if config.delayed_update else None
        shared, tree = jax.tree.flatten(state.inner)
        updates, shared = step(program, order, home, gradients, weights, shared, is_late)
        home.finish()
        token, updates = jax.lax.optimization_barrier((home.token, updates))
        return updates, Handle(token[0], token[1] + 1, jax.tree.unflatten(tree, shared))


def _new_store() -> jax.Array:
    def draw() -> np.int32:
        return np.int32(secrets.randbits(31))

    if not isinstance(jax.lax.optimization_barrier(np.int32(0)), jax.core.Tracer):
        return jnp.asarray(draw())
    # So each run of a jitted init makes a new store, and eval_shape makes none.
    return io_callback(draw, jax.ShapeDtypeStruct((), np.int32))
