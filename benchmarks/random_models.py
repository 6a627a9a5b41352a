"""Models with real shapes and RANDOM bfloat16 weights, as safetensors and as llama.cpp's GGUF.

Embeddings are large beside what the layers add, so the routers follow the token. With random tokens
they then choose almost uniformly, where real ones favour some experts and repeat recent choices.
"""

import zlib
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
from flax import nnx

from jinfinity.core.boxes import Box, BoxedArray, extents
from jinfinity.models import from_pretrained
from jinfinity.models.hf import export, pretrained
from jinfinity.models.hf.config import HFConfig

_QWEN_3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "rope_theta": 1e6}
_QWEN_3 |= {"max_position_embeddings": 4096, "rms_norm_eps": 1e-6}
SHAPES: dict[str, dict[str, Any]] = {
    # Qwen3-4B.
    "dense": _QWEN_3
    | {"model_type": "qwen3", "hidden_size": 2560, "intermediate_size": 9728}
    | {"num_hidden_layers": 36, "num_key_value_heads": 8, "tie_word_embeddings": True},
    # Qwen3-30B-A3B, with 8 of its 48 layers.
    "experts": _QWEN_3
    | {"model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144}
    | {"num_hidden_layers": 8, "num_key_value_heads": 4, "tie_word_embeddings": False}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": True},
}


class _Noise(BoxedArray):
    """A tensor whose blocks are cut from one pool of noise. Read each block only once."""

    def __init__(self, name: str, shape: tuple[int, ...], pool: np.ndarray) -> None:
        super().__init__(shape, pool.dtype)
        self._name, self._pool = name, pool

    def read(self, box: Box) -> np.ndarray:
        size = int(np.prod(extents(box)))
        start = zlib.crc32(f"{self._name}{box}".encode()) % (len(self._pool) - size)
        return self._pool[start : start + size].reshape(extents(box))


def write_safetensors(folder: Path, values: dict[str, Any]) -> None:
    noise = np.random.default_rng(0).standard_normal(16 << 20, np.float32)
    small, large = ((std * noise).astype(ml_dtypes.bfloat16) for std in (0.005, 1))
    hf_config = HFConfig(values, "")
    shapes = nnx.state(pretrained.abstract_model(hf_config))
    leaves = [
        np.ones(x.shape, small.dtype)
        if x.ndim == 1
        else _Noise(name, x.shape, large if "embed" in name else small)
        for name, x in pretrained.named_leaves(shapes).items()
    ]
    params = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
    export.write_folder(folder, params, hf_config, {})


def write_gguf(path: Path, folder: Path, values: dict[str, Any]) -> None:
    """Copies a Qwen3 model, with no tokenizer. llama.cpp needs norms and routers in float32."""
    import gguf

    has_experts, layers = "num_experts" in values, values["num_hidden_layers"]
    family = gguf.MODEL_ARCH.QWEN3MOE if has_experts else gguf.MODEL_ARCH.QWEN3
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[family])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(values["vocab_size"])
    writer.add_block_count(layers)
    writer.add_context_length(values["max_position_embeddings"])
    writer.add_embedding_length(values["hidden_size"])
    writer.add_feed_forward_length(values["intermediate_size"])
    writer.add_head_count(values["num_attention_heads"])
    writer.add_head_count_kv(values["num_key_value_heads"])
    writer.add_key_length(values["head_dim"])
    writer.add_value_length(values["head_dim"])
    writer.add_rope_freq_base(values["rope_theta"])
    writer.add_layer_norm_rms_eps(values["rms_norm_eps"])
    if has_experts:
        writer.add_expert_count(values["num_experts"])
        writer.add_expert_used_count(values["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(values["moe_intermediate_size"])

    parts = {}
    for name, tensor in pretrained.named_leaves(nnx.state(from_pretrained(folder))).items():
        stem, tensor = name.removesuffix(".weight"), tensor.as_stored()
        if stem.endswith("gate_up_proj"):
            half = tensor.shape[1] // 2
            shape = (len(tensor), half, tensor.shape[2])
            parts[stem.replace("gate_up", "gate")] = tensor, np.s_[:, :half], shape
            parts[stem.replace("gate_up", "up")] = tensor, np.s_[:, half:], shape
        else:
            parts[stem] = tensor, ..., tensor.shape
    names, types = gguf.get_tensor_name_map(family, layers), {}
    for stem, (_, _, shape) in parts.items():
        is_wide = len(shape) == 1 or stem.endswith("mlp.gate")
        types[stem] = dtype = np.dtype(np.float32 if is_wide else ml_dtypes.bfloat16)
        kind = gguf.GGMLQuantizationType["F32" if is_wide else "BF16"]
        nbytes = int(np.prod(shape)) * dtype.itemsize
        writer.add_tensor_info(f"{names.get_name(stem)}.weight", shape, dtype, nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for stem, (tensor, index, _) in parts.items():
        writer.write_tensor_data(np.ascontiguousarray(tensor[index], types[stem]).view(np.uint8))
    writer.close()
