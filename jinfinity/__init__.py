"""ZeRO-Infinity for JAX: train a Flax model whose state fits neither the device nor host RAM."""

from jinfinity.config import Config
from jinfinity.engine import Engine, StepResult
from jinfinity.errors import BudgetError, Error
from jinfinity.losses import cross_entropy
from jinfinity.offloading.interface import offload
from jinfinity.planner import plan

__all__ = [
    "BudgetError",
    "Config",
    "Engine",
    "Error",
    "StepResult",
    "cross_entropy",
    "offload",
    "plan",
]
