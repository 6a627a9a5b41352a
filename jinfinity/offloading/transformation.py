"""`offload`, and the optax transformations that it returns."""

import abc
import contextlib
import dataclasses
import secrets
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import io_callback
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jinfinity.config import Config
from jinfinity.errors import BudgetError, Error
from jinfinity.memory.budgets import host_budget
from jinfinity.offloading.homes import Pinned, Stored
from jinfinity.offloading.stepping import Arrays, buckets, step
from jinfinity.offloading.stores import Stores
from jinfinity.program.optimizer import OptimizerProgram
from jinfinity.program.splitting import split_optimizer
from jinfinity.sizes import MiB, format_size, parse_size
from jinfinity.tracing import abstract, as_array, blaming, check_config, check_optimizer

_BUCKET_BYTES = 32 * MiB
_Specs = Sequence[PartitionSpec | None]


class Handle(NamedTuple):
    """The optax state of `offload`.

    Attributes:
        inner: The optimizer's own state, with None for all that is in the store.
    """

    store: jax.Array
    version: jax.Array
    inner: Any


class Offloaded(optax.GradientTransformationExtraArgs):
    """An optax transformation whose state is off the device."""

    def close(self) -> None:
        """Frees the threads, memory and swap files. Every state behind a handle is lost."""
        self.update.__self__.close()


def offload(
    optimizer: optax.GradientTransformation,
    config: Config = Config(),  # noqa: B008
    *,
    pure: bool = False,
) -> Offloaded:
    """`optimizer` with its state on the host or NVMe, for use inside your own `jax.jit`.

    AdamW runs on the host, in the native kernel. Any other optimizer's state visits the device a
    bucket at a time. Make this the outermost transformation, and use each state once.

    Args:
        config: Its `host_memory`, `nvme_dir`, `optimizer_tier` and `delayed_update` apply.
        pure: Keep the optimizer's own state, in `pinned_host` arrays that Orbax can save, and use
            no callback. Otherwise the optax state is a handle to a store.

    Example:
        tx = offload(optax.adamw(3e-4), Config(host_memory="48GiB", nvme_dir="/mnt/nvme"))
        state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    """
    check_optimizer(optimizer)
    check_config(config)
    allowed = {
        "param_tier": ("auto", "device"),
        "activation_tier": ("auto", "device"),
        "optimizer_tier": ("auto", "host") if pure else ("auto", "host", "nvme"),
        "compute_dtype": (None,),
        "micro_batches": (1,),
        "delayed_update": (False,) if pure else (False, True),
        "nvme_dir": (None,) if pure and config.optimizer_tier == "auto" else (config.nvme_dir,),
    }
    for field in dataclasses.fields(config):
        if (value := getattr(config, field.name)) not in allowed.get(field.name, (value,)):
            raise Error(
                f"{field.name}={value!r} does not apply to offload{'(pure=True)' * pure}, which "
                f"only moves the optimizer's state. Leave it at {field.default!r}, or use Engine."
            )
    transformation = (_Pure if pure else _Handled)(optimizer, config)
    return Offloaded(transformation.init, transformation.update)


class _Transformation(abc.ABC):
    def __init__(self, optimizer: optax.GradientTransformation, config: Config) -> None:
        self._optimizer, self._config = optimizer, config
        self._host_memory = host_budget(config, jax.local_devices()[0].platform)
        self._bucket_bytes = _BUCKET_BYTES
        if config.device_memory is not None:
            room = parse_size(config.device_memory, "device_memory") // 16
            self._bucket_bytes = min(_BUCKET_BYTES, room)
        self._programs: dict[Hashable, OptimizerProgram] = {}
        # Under a jit of the caller's, this one is inlined.
        self._jitted = jax.jit(self._update_on_mesh)

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if extra:
            raise Error(
                f"An offloaded optimizer takes no extra arguments, but got {', '.join(extra)}. "
                "Apply the transformation that needs them separately, before or after it."
            )
        return self._jitted(updates, state, params)

    @abc.abstractmethod
    def init(self, params: Any) -> Any: ...

    def close(self) -> None:  # noqa: B027
        """Frees what the garbage collector would not."""

    def _program(
        self, params: Any, gradients: Any = None, *, has_params: bool = True
    ) -> OptimizerProgram:
        types, tree = jax.tree.flatten(jax.tree.map(abstract, (params, gradients)))
        key = (tree, tuple(types), has_params, jax.sharding.get_abstract_mesh())
        optimizer = self._optimizer
        if not has_params:
            optimizer = optax.GradientTransformation(
                optimizer.init, lambda updates, state, _: self._optimizer.update(updates, state)
            )
        if key not in self._programs:
            params, gradients = jax.tree.unflatten(tree, types)
            with blaming("The optimizer"):
                program = split_optimizer(optimizer, params, gradients=gradients, applies=False)
            self._programs[key] = program
        return self._programs[key]

    def _update_on_mesh(self, gradients: Any, state: Any, params: Any) -> tuple[Any, Any]:
        """Lets XLA shard the update, also on a mesh with explicit axes."""
        meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves((gradients, params)))
        mesh = next((x for x in meshes if not x.empty), jax.sharding.get_abstract_mesh())
        if not mesh.explicit_axes:
            return self._update(
                gradients, state, params, mesh, [None] * len(jax.tree.leaves(gradients))
            )
        results = gradients if params is None else params, state
        specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, results)

        def update(gradients: Any, state: Any, params: Any) -> tuple[Any, Any]:
            automatic = jax.sharding.get_abstract_mesh()
            return self._update(gradients, state, params, automatic, jax.tree.leaves(specs[0]))

        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(update, axes=mesh.explicit_axes, out_sharding=specs)
            return automatic(gradients, state, params)

    def _update(
        self, gradients: Any, state: Any, params: Any, mesh: AbstractMesh, specs: _Specs
    ) -> tuple[Any, Any]:
        weights, tree = jax.tree.flatten(gradients if params is None else params)
        # The gradient of an integer has a type of its own, which takes no arithmetic.
        gradients = [
            jnp.zeros_like(weight)
            if x.dtype == jax.dtypes.float0
            else x.astype(jnp.promote_types(x.dtype, weight.dtype))
            for x, weight in zip(jax.tree.leaves(gradients), weights, strict=True)
        ]
        trees = (jax.tree.unflatten(tree, leaves) for leaves in (weights, gradients))
        program = self._program(*trees, has_params=params is not None)
        updates, state = self._step(program, gradients, state, weights, mesh, specs)
        return jax.tree.unflatten(tree, updates), state

    @abc.abstractmethod
    def _step(
        self,
        program: OptimizerProgram,
        gradients: Arrays,
        state: Any,
        weights: Arrays,
        mesh: AbstractMesh,
        specs: _Specs,
    ) -> tuple[Arrays, Any]: ...


class _Handled(_Transformation):
    def __init__(self, optimizer: optax.GradientTransformation, config: Config) -> None:
        super().__init__(optimizer, config)
        self._stores = Stores(config, self._host_memory)
        # Under jit, a mesh with automatic axes does not tell how an array is sharded.
        self._specs: dict[Hashable, _Specs] = {}

    def init(self, params: Any) -> Handle:
        params = _arrays(params)
        program, weights = self._program(params), jax.tree.leaves(params)
        need = _offloaded_bytes(program) // jax.process_count()
        self._stores.shelves.check_fit(need, 0, is_new=True)
        specs = [getattr(_sharding(x), "spec", None) for x in weights]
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
        specs: _Specs,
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


class _Pure(_Transformation):
    def init(self, params: Any) -> Any:
        params = _arrays(params)
        program, weights = self._program(params), jax.tree.leaves(params)
        if (need := _offloaded_bytes(program) // jax.process_count()) > self._host_memory:
            raise BudgetError(
                f"The offloaded state needs {format_size(need)}, but host_memory is "
                f"{format_size(self._host_memory)}. Raise host_memory to {format_size(need)}, or "
                "leave out pure=True and set nvme_dir."
            )
        leaves = dict[int, Any]()
        for update, weight in zip(program.leaves, weights, strict=True):
            for index in update.state:
                # One at a time, so that the device never holds more.
                (array,) = program.init.of([program.init.outputs[index]])(*weights)
                array = _beside(array, weight)
                leaves[index] = jax.device_put(array, jax.memory.Space.Host)
        shared = program.init.of(program.init.outputs[index] for index in program.shared_state)
        leaves.update(
            zip(
                program.shared_state,
                (_beside(x, weights[0]) for x in shared(*weights)),
                strict=True,
            )
        )
        return program.state_tree.unflatten(program.keys.wrap([leaves[i] for i in sorted(leaves)]))

    def _step(
        self,
        program: OptimizerProgram,
        gradients: Arrays,
        state: Any,
        weights: Arrays,
        mesh: AbstractMesh,
        specs: _Specs,
    ) -> tuple[Arrays, Any]:
        leaves, tree = jax.tree.flatten(state)
        home = Pinned(program, program.keys.unwrap(leaves))
        order = buckets(program, self._bucket_bytes, has_kernel=False)
        shared = [home.state[index] for index in program.shared_state]
        updates, shared = step(program, order, home, gradients, weights, shared, None)
        for index, array in zip(program.shared_state, shared, strict=True):
            home.state[index] = array
        return updates, jax.tree.unflatten(tree, program.keys.wrap(home.state))


def _offloaded_bytes(program: OptimizerProgram) -> int:
    return sum(program.init.outputs[i].nbytes for leaf in program.leaves for i in leaf.state)


def _arrays(params: Any) -> Any:
    return jax.tree.map(lambda leaf: as_array(leaf, "A leaf of params"), params)


def _sharding(array: Any) -> Any:
    return None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)


def _beside(array: Any, weight: Any) -> jax.Array:
    """A copy on the devices of `weight`, and sharded like it if it has its shape."""
    sharding = _sharding(weight)
    if isinstance(sharding, NamedSharding) and np.shape(array) != weight.shape:
        sharding = sharding.update(spec=PartitionSpec())
    return jax.device_put(jnp.array(array), sharding)


def _new_store() -> jax.Array:
    def draw() -> np.int32:
        return np.int32(secrets.randbits(31))

    if not isinstance(jax.lax.optimization_barrier(np.int32(0)), jax.core.Tracer):
        return jnp.asarray(draw())
    # So each run of a jitted init makes a new store, and eval_shape makes none.
    return io_callback(draw, jax.ShapeDtypeStruct((), np.int32))
