"""Everything that differs between JAX versions or is not a stable JAX interface."""

import contextlib
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.interpreters import mlir, partial_eval

CALLS = frozenset({"jit", "closed_call", "core_call", "eval_jaxpr"})
"""Primitives that only call their one jaxpr."""

REMATS = frozenset({"remat2", "checkpoint"})

DERIVATIVE_RULES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})
"""The parameters of `custom_jvp` and `custom_vjp` that hold Python functions."""

BATCHING_RULES = {"custom_vmap_call": "rule"}
"""For each primitive, a parameter that is new at every call and that only `vmap` reads."""

_CUDNN_ATTENTION = (
    f"dot_product_attention_{name}{suffix}"
    for name in ("fwd", "bwd", "fp8_fwd", "fp8_bwd")
    for suffix in ("", "_wrapper")
)
KERNELS = frozenset(
    {"pallas_call", "mpmd_map", "core_map", "mosaic_gpu_p", "tpu_custom_call", "triton_kernel_call"}
    | {*_CUDNN_ATTENTION, "cudnn_fusion", "rnn_fwd", "rnn_bwd"}
    | {"scaled_matmul", "scaled_matmul_wrapper", "ffi_call"}
)
"""Primitives that run a custom kernel. A jaxpr among their parameters is not ordinary JAX code."""

KERNEL_WRAPPERS = frozenset({"run_state", "custom_partitioning"})
"""Primitives that a kernel cannot be taken out of: they give it references, or call it anew."""


def is_jaxpr(param: object) -> bool:
    return isinstance(param, core.Jaxpr | core.ClosedJaxpr)


def body(params: Mapping[str, Any]) -> Any:
    """The jaxpr that a call, scan, remat or custom derivative runs."""
    return params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]


def split_constants(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. `ClosedJaxpr` merged into `Jaxpr` after 0.10."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def bodies(params: Mapping[str, Any]) -> list[Any]:
    """The jaxprs among an equation's parameters."""
    values = (x if isinstance(x, tuple | list) else (x,) for x in params.values())
    return [x for group in values for x in group if is_jaxpr(x)]


def with_equations(
    params: Mapping[str, Any], replace: Callable[[Any], tuple[Any, Mapping[str, Any]]]
) -> dict[str, Any]:
    """`params` where each equation of its jaxprs has the primitive and parameters of `replace`."""

    def equation(eqn: Any) -> Any:
        primitive, changed = replace(eqn)
        effects = eqn.effects if primitive is eqn.primitive else frozenset()
        return eqn.replace(primitive=primitive, params=changed, effects=effects)

    def rewritten(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(rewritten, param))
        if not is_jaxpr(param):
            return param
        jaxpr, _ = split_constants(param)
        changed = jaxpr.replace(eqns=list(map(equation, jaxpr.eqns)))
        return changed if jaxpr is param else param.replace(jaxpr=changed)

    return {name: rewritten(param) for name, param in params.items()}


def primitive_of(name: str, fn: Callable[..., Sequence[Any]]) -> Any:
    """A primitive that compiles as `fn(*operands, results=results)`, and has those result types."""
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, results: results)
    mlir.register_lowering(primitive, mlir.lower_fun(fn, multiple_results=True))
    return primitive


def equations_in(params: Mapping[str, Any]) -> Iterator[Any]:
    """The equations at any depth among an equation's parameters, but none inside a kernel."""
    for jaxpr in bodies(params):
        for eqn in split_constants(jaxpr)[0].eqns:
            yield eqn
            if eqn.primitive.name not in KERNELS:
                yield from equations_in(eqn.params)


def kernels_in(name: str, params: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The parameters of each custom kernel that an equation is or holds."""
    if name in KERNELS:
        yield params
    else:
        yield from (x.params for x in equations_in(params) if x.primitive.name in KERNELS)


def is_interpreted(kernel_params: Mapping[str, Any]) -> bool:
    return bool(kernel_params.get("interpret"))


def kernel_estimate(kernel_params: Mapping[str, Any]) -> tuple[int, int] | None:
    """The FLOPs and bytes that a Pallas kernel's author stated."""
    estimate = kernel_params.get("cost_estimate")
    return None if estimate is None else (estimate.flops, estimate.bytes_accessed)


def kernel_label(name: str, params: Mapping[str, Any]) -> str:
    """A kernel's primitive, its own name and the names of its grid's axes, between spaces."""
    own = params.get("name")
    if own is None and (found := bodies(params)):
        own = split_constants(found[0])[0].debug_info.func_name
    meshes = params.get("meshes") or [params.get("mesh")]
    axes = getattr(meshes[0], "grid_names", ())
    return " ".join(x for x in (name, own, *axes) if isinstance(x, str))


class AttentionOptions(NamedTuple):
    is_causal: bool
    window: int | None
    has_heads_first: bool


def attention_options(kernel_params: Mapping[str, Any]) -> AttentionOptions:
    """The mask and layout of cuDNN's attention. Pallas' kernels do not state theirs."""
    mask = getattr(kernel_params.get("mask_type"), "name", "")
    return AttentionOptions(
        is_causal="CAUSAL" in mask or bool(kernel_params.get("use_causal_mask")),
        window=kernel_params.get("sliding_window_length"),
        has_heads_first=kernel_params.get("layout") == 1,
    )


@contextlib.contextmanager
def assuming_cuda(capability: tuple[int, int]) -> Iterator[None]:
    """Lets JAX's attention kernels be traced for such a GPU on a machine that has none.

    While tracing, they ask for the versions of CUDA and cuDNN and for the capability of the local
    GPU. The answers change for every thread, and only if JAX has no GPU here.
    """
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    versions = types.SimpleNamespace(
        cudnn_get_version=lambda: 92300, cuda_runtime_get_version=lambda: 13000
    )
    answers = [
        (cudnn, "cuda_versions", versions),
        (cudnn, "check_compute_capability", lambda x: capability >= tuple(map(int, x.split(".")))),
    ]
    if mosaic := sys.modules.get("jax.experimental.pallas.ops.gpu.attention_mgpu"):
        answers.append((mosaic, "cuda_versions", versions))
    with contextlib.ExitStack() as stack:
        for module, name, answer in answers if jax.default_backend() != "gpu" else ():
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, answer)
        yield


def without_dead_code(jaxpr: Any) -> Any:
    """Removes dead equations, also inside scans and calls. Every input stays."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def matmul_precision() -> str | None:
    """This thread's `jax.default_matmul_precision`. Workers must be given the caller's setting."""
    return cast(str | None, jax.config.jax_default_matmul_precision)  # type: ignore[attr-defined]


def has_x64() -> bool:
    """Whether 64-bit types are on in this thread. Workers must be given the caller's setting."""
    return bool(jax.numpy.result_type(float).itemsize == 8)


def is_idle(eqn: Any) -> bool:
    """Whether it is a reshard that does nothing, as `jnp.where` adds under automatic axes."""
    return eqn.primitive.name == "reshard" and not eqn.params["dst_sharding"].mesh.explicit_axes


def scan_arity(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def bind(primitive: Any, params: Mapping[str, Any], origin: Any, args: Sequence[Any]) -> list[Any]:
    """Applies a primitive in the context, and with the source line, of the equation `origin`.

    The mesh stays the caller's, since a piece of a program for many devices may run on one.
    """
    source, mesh = origin.source_info, jax.sharding.get_abstract_mesh()
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), origin.ctx.manager:
        is_same = jax.sharding.get_abstract_mesh() == mesh
        with contextlib.nullcontext() if is_same else _on_mesh(mesh):
            result = primitive.bind(*args, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


@contextlib.contextmanager
def _on_mesh(mesh: jax.sharding.AbstractMesh) -> Iterator[None]:
    # JAX goes from one mesh to another of a different size only by way of none.
    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.sharding.use_abstract_mesh(mesh),
    ):
        yield


def context(origin: Any) -> Any:
    """The settings, such as `compute_on`, under which an equation was traced."""
    return origin.ctx


def frames(origin: Any) -> list[str]:
    """The lines outside JAX that made an equation, innermost first. Each starts with its path."""
    return source_info_util.summarize(origin.source_info, num_frames=1000).splitlines()[::-1]


def traceback(origin: Any) -> Hashable:
    """A key that is equal for equations that the same calls made."""
    key: Hashable = origin.source_info.traceback
    return key


def varying_axes(aval: Any) -> frozenset[str] | None:
    """The mesh axes over which `check_vma` lets a value vary.

    It is None for a reference, a token, and an array that is marked as reduced or unreduced.
    """
    if not isinstance(aval, jax.core.ShapedArray) or aval.mat.reduced or aval.mat.unreduced:
        return None
    return frozenset(aval.mat.varying)


def manual_axes(shard_map_params: Mapping[str, Any]) -> tuple[str, ...]:
    """The axes that a `shard_map` maps over, in the order of its mesh."""
    names = shard_map_params["mesh"].axis_names
    return tuple(name for name in names if name in shard_map_params["newly_manual_axes"])


def has_counter_bits(key_dtype: Any, params: Mapping[str, Any], origin: Any) -> bool:
    """Whether each element of a `random_bits` is the Threefry hash of its own flat index."""
    with origin.ctx.manager:
        partitionable = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    return partitionable and str(key_dtype) == "key<fry>" and params.get("num_streams", 1) == 1


def register_for_dma(device: Any, address: int, nbytes: int) -> Callable[[], None]:
    """Lets devices read this host memory directly. Returns the function that ends that."""
    client = device.client
    client.dma_map(address, nbytes)
    return lambda: client.dma_unmap(address)


def coordination_client() -> Any:
    """The key-value store of `jax.distributed`, or None if that has not been initialised."""
    from jax._src import distributed

    return distributed.global_state.client


def new_cpu_devices(count: int) -> list[Any]:
    """CPU devices of a new client, since the backend's count is fixed once it has started."""
    from jax._src.lib import xla_client

    client: Any = xla_client.make_cpu_client(num_devices=count)
    return list(client.devices())


def compile_only_gpus(target: str, nodes: int, on_a_node: int) -> list[Any]:
    """GPUs that hold and run nothing, from the text of XLA's `GpuTargetConfigProto`."""
    from jax.experimental import topologies

    shape = f"1x{nodes}x{on_a_node}"
    return topologies.get_topology_desc("", "cuda", target_config=target, topology=shape).devices


def operands_of(value: Any) -> Iterator[Any]:
    """The tracers that the operation which made `value` computed it from.

    It yields nothing where that is unknown: for an array, for the result of a loop or of an
    operation with effects, and under a version of JAX that keeps no such record.
    """
    equation: Any = getattr(value, "parent", None)
    operands = getattr(equation, "in_tracers", ())
    if not operands or equation.effects:
        return
    if not (inner := bodies(equation.params)):
        yield from operands
    elif equation.primitive.name in CALLS | {"cond"}:
        wanted = [result is value.val for result in equation.outvars]
        for jaxpr in inner:
            _, used = partial_eval.dce_jaxpr(split_constants(jaxpr)[0], wanted)
            # A cond's first operand chooses the branch.
            passed = operands[len(operands) - len(used) :]
            yield from (x for x, is_used in zip(passed, used, strict=True) if is_used)


def register_array_type(cls: type) -> None:
    """Lets a class and its subclasses be arguments of `jax.jit`, `jax.grad` and `jax.device_put`.

    JAX gets the type without reading, and the contents only when it runs something. It has no
    public interface for this. If the private one changes, JAX refuses such arguments as invalid.
    """

    def type_of(array: Any) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return jax.typeof(np.broadcast_to(np.zeros((), dtype), array.shape))

    with contextlib.suppress(ImportError, AttributeError):
        from jax._src import core as jax_core
        from jax._src import dtypes

        canonical = dtypes.canonicalize_value
        dtypes.register_canonicalize_value_handler(cls, lambda x: canonical(np.asarray(x)))
        jax_core.pytype_aval_mappings[cls] = type_of
