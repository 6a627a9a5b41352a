"""The models and budgets that accelerator.py runs on a machine, and how all its steps are timed."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

MiB, GiB = 1 << 20, 1 << 30
ADAMW = {"learning_rate": 1e-4, "weight_decay": 0.01}
Record = dict[str, Any]
"""A result: its name under "result", a sentence under "text", its figures, and "ok" for a check."""

# Bytes a parameter. Resident: weights, two moments and a gradient in float32, and 16-bit copies of
# the first and the last. The engine's host tier: three in float32 and the 16-bit weights.
_RESIDENT, _STORED = 20, 14
# FSDP2 pins float32 weights and gradients, in blocks that it rounds up to powers of two.
_FSDP2 = 24
# What a layer keeps for its backward pass, in bytes for each token and feature, on the high side.
_KEPT = 80
# Seconds to make one parameter's state and store it, as measured on one thread of a 2 GHz Xeon.
_FILL_SECONDS = 19e-9
# Filling the tiers takes half a minute for this many layers of the full width.
_MOST_LAYERS = 6


class Machine(NamedTuple):
    """`device_bytes` is what XLA's allocator has of one device."""

    platform: str
    devices: int
    device_bytes: int
    host_bytes: int


class Shape(NamedTuple):
    """A Llama and its batch. At 4096 features its layers are those of Llama 3 8B."""

    features: int
    layers: int
    rows: int
    length: int

    @property
    def heads(self) -> int:
        return max(self.features // 128, 4)

    @property
    def kv_heads(self) -> int:
        return self.heads // 4

    @property
    def head_width(self) -> int:
        return self.features // self.heads

    @property
    def mlp_features(self) -> int:
        return self.features * 7 // 2

    @property
    def vocabulary(self) -> int:
        return 8 * self.features

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    @property
    def parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_width
        layer = attention + 3 * self.mlp_features + 2
        return (self.layers * layer + 2 * self.vocabulary + 1) * self.features


def plan_runs(
    machine: Machine, folder: str, nvme_dir: str | None
) -> dict[str, dict[str, Any] | str]:
    """Each part's keyword arguments, or why it cannot run here."""
    is_small = machine.platform == "cpu"
    checked = Shape(128, 2, 1, 16) if is_small else Shape(1024, 3, 1, 256)
    shape = Shape(128, 2, 2, 32) if is_small else _compared(machine)
    # The baselines get the whole card. The engine gets 10 GiB at the full width, with which its
    # stages are short enough to compile quickly, and the same in the large model.
    device = 4 * MiB if is_small else min(shape.features * 5 * MiB // 2, machine.device_bytes // 2)
    large = shape._replace(layers=shape.layers + 1)
    while not is_small and 16 * large.parameters <= machine.device_bytes * 1.1:
        large = large._replace(layers=large.layers + 1)

    def engine(shape: Shape, **more: Any) -> dict[str, Any]:
        host = min(_STORED * shape.parameters + device, machine.host_bytes * 8 // 10)
        budgets = {"device_memory": device, "host_memory": host, "compute_dtype": "bfloat16"}
        tiers = {} if more.get("nvme_dir") else {"param_tier": "host", "optimizer_tier": "host"}
        return {"shape": shape, "config": budgets | tiers | more}

    runs: dict[str, dict[str, Any] | str] = {
        "parity": {"shape": checked, "devices": 1, "folder": folder},
        "engine": engine(shape),
        "transfers": {"nbytes": (8 if is_small else 256) * MiB, "width": 256 if is_small else 4096},
        "attention": {"length": 256 if is_small else 8192, "heads": 4 if is_small else 32},
        "resident": {"shape": shape},
        "fsdp2": {"shape": shape, "is_small": is_small, "folder": folder},
        "large": engine(large, nvme_dir=nvme_dir),
    }
    if machine.devices > 1:
        runs["mesh"] = {"shape": checked, "devices": machine.devices, "folder": folder}
    need = _STORED * large.parameters + device // 2
    if need > machine.host_bytes * 8 // 10 and not nvme_dir:
        runs["large"] = f"it needs {need / 0.8 / GiB:.0f} GiB of RAM. Give it an --nvme-dir"
    return runs


def seconds_to_fill(shape: Shape, smaller: Record | None) -> float:
    """An estimate for the engine's tiers. A smaller model's whole start, if any, bounds it."""
    if smaller is None:
        return _FILL_SECONDS * shape.parameters
    return min(_FILL_SECONDS, smaller["start_seconds"] / smaller["parameters"]) * shape.parameters


def _compared(machine: Machine) -> Shape:
    """The widest and then deepest model that resident JAX and FSDP2 can both train here."""
    shapes = [Shape(x, n, 4, 2048) for x in (4096, 2048, 1024) for n in range(_MOST_LAYERS, 3, -1)]
    for shape in shapes:
        kept = _KEPT * shape.layers * shape.tokens * shape.features
        fits_device = _RESIDENT * shape.parameters + kept <= 0.8 * machine.device_bytes
        if fits_device and _FSDP2 * shape.parameters <= 0.6 * machine.host_bytes:
            return shape
    return shapes[-1]


def timed_steps(system: str, step: Callable[[], float], shape: Shape, warm_up: int = 2) -> Record:
    """The median of five steps in a row. `step` waits for its loss."""
    losses, seconds = [], []
    for _ in range(warm_up + 5):
        start = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - start)
    steady = seconds[warm_up:]
    median = statistics.median(steady)
    rate = 6 * shape.parameters * shape.tokens / median / 1e12
    is_finite = all(map(math.isfinite, losses))
    return {
        "result": "step",
        "system": system,
        "ok": is_finite,
        **shape._asdict(),
        "step_seconds": median,
        "all_seconds": seconds,
        "losses": losses if is_finite else list(map(str, losses)),
        "tflops": rate,
        "text": f"{system}, {shape.parameters / 1e6:,.0f}M parameters, {shape.tokens} tokens: "
        f"{median:.3f} s a step ({min(steady):.3f} to {max(steady):.3f}), {rate:.3g} "
        f"TFLOP/s at 6 a parameter and token, last loss {losses[-1]:.4f}",
    }
