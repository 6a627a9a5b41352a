"""The interface through which loading and generation use a model of any family."""

import abc
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import numpy as np
from flax import nnx

from jinfinity.core.boxes import LazyArray, Shape

Attend = Callable[..., jax.Array]
"""`jinfinity.attention` with its mask chosen, which leaves a layer these keywords to pass:
`window`, `scale`, `soft_cap` and `relative_bias`."""

FeedForward = Callable[[int, jax.Array], jax.Array]
"""Maps a layer's index and its feed-forward network's input to that network's output."""

Mixture = Callable[[int, jax.Array, jax.Array, jax.Array], jax.Array]
"""Maps a mixture's index, its input, and its router's choices and weights to its output."""

FFNWeights = tuple[LazyArray, LazyArray]
"""An up projection `[neurons, features]` and a down projection `[features, neurons]`."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The hyperparameters that all families have.

    Attributes:
        layers: With an encoder, the decoder's.
        is_head_optional: Whether a head that is not tied starts as a copy of the embedding, if
            the checkpoint has none.
        logit_cap: If it is set, the logits are `logit_cap * tanh(logits / logit_cap)`.
        balancing_weight: What the loss multiplies the routers' balancing loss by. It is None for a
            model without experts.
    """

    vocab_size: int
    context_length: int
    features: int
    mlp_features: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    tied: bool = False
    is_head_optional: bool = False
    norm_eps: float = 1e-6
    init_std: float = 0.02
    logit_cap: float | None = None
    balancing_weight: float | None = None


class Recurrence(Protocol):
    """How a recurrent layer reaches earlier tokens, in packed rows or through the cache.

    In decoding, each call takes the next of the states that `Model.state_shapes` lists.
    """

    def earlier(self, x: jax.Array, count: int) -> list[jax.Array]:
        """Returns `x` as it was `count` tokens before, and so on down to 1, or zeros.

        `x` is `[batch, length, channels]`, and the state of a row is `[count, channels]`.
        """

    def delta_rule(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        log_decays: jax.Array,
        rates: jax.Array,
    ) -> jax.Array:
        """Returns the results of `gated_delta_rule`, from the state that earlier tokens left."""


class DecodeContext(NamedTuple):
    """What the decoder hands to a model for one pass over new tokens.

    Attributes:
        attend: Self-attention over the KV cache. Call it once for each layer, in order.
        encoded: The result of `Model.encode`, if the model has an encoder.
        feed_forward: If given, call it in place of each network that `Model.relu_layers` lists.
        recurrence: The cached state of the recurrent layers, if the model has any.
        mixture: Applies the experts that `moe.without_experts` took out of the model.
    """

    attend: Attend
    encoded: Any = None
    feed_forward: FeedForward | None = None
    recurrence: Recurrence | None = None
    mixture: Mixture | None = None


class Frozen(nnx.Variable):
    """A weight that does not train. Optimizers and `Engine` update only `nnx.Param`s."""

    is_frozen = True


class Model(nnx.Module):
    """A language model that can be loaded from a checkpoint and can generate tokens.

    The path of attributes to each weight is its tensor's name in a Hugging Face checkpoint.

    Attributes:
        embedding_name: The tensor of the token embedding.
        head_name: The tensor of the output projection. A model with tied weights has none.
        base_model_prefix: The prefix that names lack in a checkpoint saved without the head.
        ignored_suffixes: Tensors that some checkpoints hold but that are not needed.
        ignored_prefixes: Likewise for whole parts, such as a vision tower, with or without the
            base model's prefix.
        wide_suffixes: Small tensors that 16-bit checkpoints may hold in float32.
        activation: The feed-forward activation, as error messages name it.
        has_encoder: Whether `encode` reads the prompt, and decoding begins at `start_token`.
    """

    embedding_name: ClassVar[str]
    head_name: ClassVar[str] = "lm_head.weight"
    base_model_prefix: ClassVar[str] = ""
    ignored_suffixes: ClassVar[tuple[str, ...]] = ()
    ignored_prefixes: ClassVar[tuple[str, ...]] = ()
    wide_suffixes: ClassVar[tuple[str, ...]] = ()
    has_encoder: ClassVar[bool] = False
    activation: str
    start_token: int

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.vocab_size = config.vocab_size
        self.context_length = config.context_length

    @property
    def has_experts(self) -> bool:
        return self.config.balancing_weight is not None

    @abc.abstractmethod
    def embed(self, tokens: np.ndarray, positions: np.ndarray, lengths: np.ndarray) -> Any:
        """Looks up tokens on the host. The result is a pytree whose first leaf is embeddings.

        `lengths` has the length of each row's whole text so far, of which `tokens` may be a part.
        """

    @abc.abstractmethod
    def decode(self, embedded: Any, context: DecodeContext) -> jax.Array:
        """Returns the final hidden states of new tokens, given the result of `embed`."""

    def encode(self, embedded: Any, key_mask: jax.Array) -> Any:
        """Runs the encoder on embedded prompts. `key_mask` is false where they are padded."""
        raise NotImplementedError

    def in_compute_dtype(self) -> Self:
        """Returns the model with its frozen weights converted to the dtype of those that train.

        `Config.compute_dtype` converts only the latter. So a frozen base can be stored in any type,
        and that setting still decides the arithmetic.
        """

        def is_variable(node: object) -> bool:
            return isinstance(node, nnx.Variable)

        def convert(node: Any) -> Any:
            differs = isinstance(node, Frozen) and trained and node.dtype != trained[0].dtype
            return jax.tree.map(lambda x: x.astype(trained[0].dtype), node) if differs else node

        trained = [x for x in jax.tree.leaves(self, is_variable) if isinstance(x, nnx.Param)]
        return jax.tree.map(convert, self, is_leaf=is_variable)

    def ignores(self, tensor: str) -> bool:
        """Whether a tensor of a checkpoint or an adapter is one that the model does not need."""
        in_part = tensor.removeprefix(self.base_model_prefix).startswith(self.ignored_prefixes)
        return in_part or tensor.endswith(self.ignored_suffixes)

    def head(self) -> jax.Array:
        """Returns the output projection, `[vocabulary, features]`."""
        name = self.embedding_name if self.config.tied else self.head_name
        return operator.attrgetter(name)(self)[...]

    def kv_shapes(self) -> list[tuple[int, int]]:
        """Returns the KV heads and the head width of each layer's part of the KV cache."""
        return [(self.config.kv_heads, self.config.head_width)] * self.config.layers

    def state_shapes(self) -> list[Shape]:
        """Returns the shape of one row's state for each call of a `Recurrence`, in order."""
        return []

    def restart_lengths(self) -> set[int]:
        """Returns the lengths at which a growing text must be computed again from its start."""
        return set()

    def relu_layers(self) -> list[FFNWeights]:
        """Returns the feed-forward networks that can be sparse: plain ReLU with no biases."""
        return []
