"""Language models as plain Flax NNX modules, loaded lazily from Hugging Face checkpoints."""

from jinfinity.models.pretrained import from_pretrained

__all__ = ["from_pretrained"]
