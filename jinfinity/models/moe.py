"""A mixture of experts, which takes the place of a layer's feed-forward network.

A family puts `expert_fields` in its config, and a `MixtureOfExperts` under the name `mlp` in its
blocks. The weights have the names and shapes that transformers 5 gives them, with all of a layer's
experts in two arrays. `hf/expert_files.py` translates to and from a tensor for each expert.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jinfinity.models.base import DecodeContext, Model
from jinfinity.models.decoder import Context
from jinfinity.models.decoder_config import DecoderConfig
from jinfinity.models.hf.config import HFConfig
from jinfinity.models.layers import normal, project
from jinfinity.models.segments import Segments
from jinfinity.ops.experts import routed_experts


@dataclass(frozen=True, kw_only=True)
class MoEConfig(DecoderConfig):
    """The hyperparameters of a decoder with experts.

    Attributes:
        experts: How many a layer has.
        active_experts: How many of them each token runs through.
        expert_features: The neurons of each.
        renormalizes: Whether the probabilities of a token's experts are scaled to sum to one.
    """

    experts: int
    active_experts: int
    expert_features: int
    renormalizes: bool = True


def expert_fields(hf_config: HFConfig, width_key: str) -> dict[str, Any]:
    """Reads the fields of a `MoEConfig` but for `renormalizes`, and the balancing loss's weight.

    Args:
        hf_config: Its defaults must have `num_experts`, `num_experts_per_tok` and `width_key`.
        width_key: The key of an expert's neurons.
    """
    hf_config.choice("hidden_act", "silu", "swish")
    # Families and versions of transformers differ in which of these they write.
    key = "num_local_experts" if hf_config.get("num_local_experts") is not None else "num_experts"
    experts, active = hf_config.count(key), hf_config.count("num_experts_per_tok")
    if hf_config.values.get("num_experts") not in (None, experts):
        raise hf_config.invalid("num_experts", f"the same as num_local_experts={experts}")
    if active > experts:
        raise hf_config.invalid("num_experts_per_tok", f"at most {key}={experts}")
    is_on = hf_config.flag("output_router_logits", False)
    is_on = is_on and hf_config.get("router_aux_loss_coef") != 0
    return {
        "experts": experts,
        "active_experts": active,
        "expert_features": hf_config.count(width_key),
        "balancing_weight": hf_config.number("router_aux_loss_coef", 0.001) if is_on else 0.0,
    }


class Router(nnx.Module):
    """Chooses each token's experts. It computes in float32, where near ties are rare."""

    def __init__(self, config: MoEConfig, rngs: nnx.Rngs) -> None:
        self.active = config.active_experts
        self.renormalizes = config.renormalizes
        self.weight = normal((config.experts, config.features), config.init_std, rngs)

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, jax.Array]:
        """Returns the chosen experts and the weight of each, both `[batch, length, active]`."""
        logits = project(x.astype(jnp.float32), self.weight[...].astype(jnp.float32))
        probabilities = jax.nn.softmax(logits)
        weights, choices = jax.lax.top_k(probabilities, self.active)
        if isinstance(context, Segments) and context.balance:
            context.balance.add(probabilities, choices)
        return choices, weights / weights.sum(-1, keepdims=True) if self.renormalizes else weights


class Experts(nnx.Module):
    """Gated SiLU networks, stacked along a first axis.

    Attributes:
        gate_up_proj: `[experts, 2 * neurons, features]`: each one's gate, then its up projection.
        down_proj: `[experts, features, neurons]`.
    """

    def __init__(self, config: MoEConfig, rngs: nnx.Rngs) -> None:
        count, neurons, features = config.experts, config.expert_features, config.features
        self.gate_up_proj = normal((count, 2 * neurons, features), config.init_std, rngs)
        self.down_proj = normal((count, features, neurons), config.init_std, rngs)

    def __call__(
        self, x: jax.Array, choices: jax.Array, weights: jax.Array, context: Context
    ) -> jax.Array:
        gate, up = jnp.split(self.gate_up_proj[...], 2, axis=1)
        return routed_experts(x, choices, weights, gate, up, self.down_proj[...])


class _ExpertsElsewhere(nnx.Module):
    """Stands in for `Experts` whose weights the decoder holds."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __call__(
        self, x: jax.Array, choices: jax.Array, weights: jax.Array, context: DecodeContext
    ) -> jax.Array:
        assert context.mixture is not None
        return context.mixture(self.index, x, choices, weights)


class MixtureOfExperts(nnx.Module):
    """A router and its experts. A family with a shared expert adds that one's result to this."""

    def __init__(self, config: MoEConfig, rngs: nnx.Rngs) -> None:
        self.gate = Router(config, rngs)
        self.experts = Experts(config, rngs)

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        return self.experts(x, *self.gate(x, context), context)


def without_experts(model: Model) -> tuple[Model, list[tuple[Any, Any]]]:
    """Returns a copy that calls `DecodeContext.mixture`, and the two weights of each `Experts`."""
    weights = []

    def replaced(node: Any) -> Any:
        if not isinstance(node, Experts):
            return node
        weights.append((node.gate_up_proj.get_value(), node.down_proj.get_value()))
        return _ExpertsElsewhere(len(weights) - 1)

    return jax.tree.map(replaced, model, is_leaf=lambda node: isinstance(node, Experts)), weights
