"""ZeRO-Infinity for JAX: train a Flax model whose state fits neither the device nor host RAM."""

from jinfinity.config import Config
from jinfinity.config_files.reading import load_config
from jinfinity.engine import Engine, StepResult
from jinfinity.errors import BudgetError, Error
from jinfinity.inference.interface import generate
from jinfinity.losses import cross_entropy
from jinfinity.offloading.interface import offload
from jinfinity.planner import plan
from jinfinity.streaming import stream

__all__ = [
    "BudgetError",
    "Config",
    "Engine",
    "Error",
    "StepResult",
    "cross_entropy",
    "generate",
    "load_config",
    "offload",
    "plan",
    "stream",
]
