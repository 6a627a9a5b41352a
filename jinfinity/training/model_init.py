"""Finds the model that training starts from: a preset, a folder or a Hugging Face name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from flax import nnx

from jinfinity.core.errors import Error, did_you_mean
from jinfinity.models import presets
from jinfinity.models.hf import export, hub, pretrained
from jinfinity.models.hf.config import HFConfig
from jinfinity.models.layers import CausalLM
from jinfinity.training.settings import Settings


@dataclass(frozen=True)
class InitialModel:
    """The model that a run starts from. Its weights, a long download, are not yet fetched.

    Attributes:
        abstract: The model with only the shapes and types of its weights.
        extra_files: The files that are copied beside the trained weights, such as the tokenizer.
        source: Where the weights are, or None for a preset.
    """

    config: HFConfig
    abstract: CausalLM
    extra_files: Mapping[str, bytes]
    source: hub.ModelSource | None

    def params(self, seed: int, *, is_resumed: bool) -> nnx.State | Callable[[], nnx.State]:
        """Returns lazy weights, or a function that the engine traces to create random ones.

        A resumed run restores its weights, so it gets the function and downloads nothing.
        """
        if self.source is None or is_resumed:
            return lambda: nnx.state(pretrained.build(self.config, seed))
        return nnx.state(pretrained.load_weights(self.abstract, self.source))


def read_architecture(settings: Settings) -> tuple[hub.ModelSource | None, HFConfig, CausalLM]:
    """Returns a model's source, configuration and abstract module. It reads only config.json."""
    name = settings.model
    if name in presets.PRESETS and not Path(name, hub.CONFIG_FILE).exists():
        source = None
        config = HFConfig(presets.PRESETS[name], f"the preset {name}")
    else:
        source = _open_source(name)
        config = pretrained.read_hf_config(source)
    abstract_model = pretrained.abstract_model(config)
    if not isinstance(abstract_model, CausalLM):
        raise Error(
            f"{name} has an encoder, and this command trains next-token models. Choose one of "
            "those, or train it with jinfinity.Engine."
        )
    return source, config, abstract_model


def find_initial_model(settings: Settings) -> InitialModel:
    source, config, abstract = read_architecture(settings)
    if settings.seq_len > abstract.context_length:
        raise Error(
            f"seq_len={settings.seq_len} is beyond the context of {settings.model}. "
            f"Set seq_len to {abstract.context_length} or less."
        )
    if source is None:
        return InitialModel(config, abstract, presets.byte_tokenizer(), None)
    if source.find(export.TOKENIZER_FILE) is None:
        raise Error(
            f"{settings.model} has no {export.TOKENIZER_FILE}. Save the model's tokenizer beside "
            "its weights, with transformers' AutoTokenizer.save_pretrained."
        )
    return InitialModel(config, abstract, export.read_extra_files(source), source)


def _open_source(name: str) -> hub.ModelSource:
    try:
        return hub.open_source(name)
    except hub.UnknownModelError as error:
        hint = did_you_mean(name, presets.PRESETS)
        message = f"{error} The presets are {', '.join(presets.PRESETS)}. {hint}"
        raise Error(message.rstrip()) from error
