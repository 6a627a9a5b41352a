"""ZeRO-Infinity for JAX: train a Flax model whose state fits neither the device nor host RAM."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from jinfinity.core import dependencies

if TYPE_CHECKING:
    from jinfinity.config import Config
    from jinfinity.config.loading import load_config
    from jinfinity.core.errors import BudgetError, Error
    from jinfinity.engine.engine import Engine, StepResult
    from jinfinity.engine.plan import plan
    from jinfinity.engine.stream import stream
    from jinfinity.inference.api import generate
    from jinfinity.offloading.api import offload
    from jinfinity.ops.attention import attention
    from jinfinity.ops.losses import cross_entropy

__all__ = [
    "BudgetError",
    "Config",
    "Engine",
    "Error",
    "StepResult",
    "attention",
    "cross_entropy",
    "generate",
    "load_config",
    "offload",
    "plan",
    "stream",
]

# Each name is imported at its first use. Python runs this file before the command line's `main`,
# which must start even if JAX cannot be imported, in order to say so.
_MODULES = {
    "BudgetError": "core.errors",
    "Config": "config",
    "Engine": "engine.engine",
    "Error": "core.errors",
    "StepResult": "engine.engine",
    "attention": "ops.attention",
    "cross_entropy": "ops.losses",
    "generate": "inference.api",
    "load_config": "config.loading",
    "offload": "offloading.api",
    "plan": "engine.plan",
    "stream": "engine.stream",
}

dependencies.skip_cuda_check_without_gpu()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        path = f"{__name__}.{_MODULES.get(name, name)}"
        with dependencies.explained():
            is_public = name.isidentifier() and not name.startswith("_")
            if not is_public or not importlib.util.find_spec(path):
                raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
            module = importlib.import_module(path)
        globals()[name] = getattr(module, name) if name in _MODULES else module
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
