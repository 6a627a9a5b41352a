"""Runs XLA's GPU compiler on a machine with no card, to learn the size of a GPU's temporaries.

The compiler is part of JAX's CUDA plugin. Given a description of a GPU, the plugin makes devices
that can be compiled for, but that hold no arrays and run nothing.
"""

import contextlib
import importlib.util
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import jax

from jinfinity.core import compat
from jinfinity.core.sizes import GiB, KiB, MiB
from jinfinity.ops import target
from jinfinity.planning.hardware import Hardware

# Each plugin, and a version of CUDA for which it generates code.
_PLUGINS = {"jax_cuda13_plugin": "13.0.0", "jax_cuda12_plugin": "12.8.0"}


@dataclass(frozen=True, kw_only=True)
class _Gpu:
    """The figures from a GPU's data sheet that the compiler needs.

    Attributes:
        lanes: The float32 units of one multiprocessor. `threads` and `shared_bytes` are also for
            one.
    """

    capability: tuple[int, int]
    multiprocessors: int
    lanes: int
    threads: int
    shared_bytes: int
    cache_bytes: int
    gigahertz: float
    memory_bytes: int
    memory_rate: int


# The V100 is missing because CUDA 13 no longer compiles for it.
# fmt: off
_GPUS = {
    "H100": _Gpu(
        capability=(9, 0), multiprocessors=132, lanes=128, threads=2048, shared_bytes=228 * KiB,
        cache_bytes=50 * MiB, gigahertz=1.98, memory_bytes=79 * GiB, memory_rate=3350 * 10**9,
    ),
    "A100": _Gpu(
        capability=(8, 0), multiprocessors=108, lanes=64, threads=2048, shared_bytes=164 * KiB,
        cache_bytes=40 * MiB, gigahertz=1.41, memory_bytes=39 * GiB, memory_rate=1555 * 10**9,
    ),
    "L4": _Gpu(
        capability=(8, 9), multiprocessors=58, lanes=128, threads=1536, shared_bytes=100 * KiB,
        cache_bytes=48 * MiB, gigahertz=2.04, memory_bytes=22 * GiB, memory_rate=300 * 10**9,
    ),
    "RTX 4090": _Gpu(
        capability=(8, 9), multiprocessors=128, lanes=128, threads=1536, shared_bytes=100 * KiB,
        cache_bytes=72 * MiB, gigahertz=2.52, memory_bytes=23 * GiB, memory_rate=1008 * 10**9,
    ),
}
# fmt: on


def cuda_version() -> str | None:
    """The CUDA version of the installed plugin, or None if there is no plugin."""
    return next((x for name, x in _PLUGINS.items() if importlib.util.find_spec(name)), None)


def obstacle(machine: Hardware) -> str | None:
    """Why the compiler cannot be used for this machine's GPUs, or None if it can."""
    if machine.gpu_model not in _GPUS:
        return f"XLA's GPU compiler is used only for these GPUs: {', '.join(_GPUS)}."
    if cuda_version() is None:
        return "For the GPU's own, install jinfinity with the extra gpu-compiler."
    return None


@contextlib.contextmanager
def tracing_for(machine: Hardware) -> Iterator[None]:
    """Lets a loss choose and call the attention kernels of this machine. It needs no plugin."""
    with contextlib.ExitStack() as stack:
        capability: tuple[int, ...] = ()
        if machine.platform == "gpu":
            # A GPU that is not listed gets no more than the oldest that is.
            listed = _GPUS.get(machine.gpu_model or "", _GPUS["A100"]).capability
            stack.enter_context(compat.assuming_cuda(listed))
            capability = (7, 0) if machine.gpu_model == "V100" else listed
        stack.enter_context(target.assuming(target.Target(machine.platform, capability)))
        yield


def devices(model: str, nodes: int, on_a_node: int) -> list[jax.Device]:
    """Compile-only devices for a GPU model such as "H100", in the order of their nodes."""
    # The description has only fields that every supported plugin knows: any other is an error.
    gpu = _GPUS[model]
    major, minor = gpu.capability
    capability: dict[str, object] = {"major": major, "minor": minor}
    if major >= 9:
        capability["feature_extension"] = "ACCELERATED_FEATURES"
    versions = ("driver_version", "runtime_version", "compile_time_toolkit_version")
    device = {
        "name": f'"NVIDIA {model}"',
        "cuda_compute_capability": capability,
        **dict.fromkeys(versions, f'"{cuda_version()}"'),
        "dnn_version": '"9.10.0"',
        "cub_version": '"3.1.2"',
        "core_count": gpu.multiprocessors,
        "fpus_per_core": gpu.lanes,
        "clock_rate_ghz": gpu.gigahertz,
        "threads_per_core_limit": gpu.threads,
        "device_memory_size": gpu.memory_bytes,
        "memory_bandwidth": gpu.memory_rate,
        "l2_cache_size": gpu.cache_bytes,
        "shared_memory_per_core": gpu.shared_bytes,
        # CUDA keeps one KiB of each block's for itself.
        "shared_memory_per_block_optin": gpu.shared_bytes - KiB,
        # The rest is the same for every compute capability from 8.0 on.
        "shared_memory_per_block": 48 * KiB,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "registers_per_core_limit": 1 << 16,
        "registers_per_block_limit": 1 << 16,
        "thread_dim_limit_x": 1024,
        "thread_dim_limit_y": 1024,
        "thread_dim_limit_z": 64,
        "block_dim_limit_x": (1 << 31) - 1,
        "block_dim_limit_y": (1 << 16) - 1,
        "block_dim_limit_z": (1 << 16) - 1,
    }
    names = {"platform_name": '"CUDA"', "device_description_str": device["name"]}
    return compat.compile_only_gpus(_as_text(names | {"gpu_device_info": device}), nodes, on_a_node)


def _as_text(message: Mapping[str, object]) -> str:
    """Writes a message in the text format of protocol buffers."""
    return " ".join(
        f"{name} {{ {_as_text(value)} }}" if isinstance(value, dict) else f"{name}: {value}"
        for name, value in message.items()
    )
