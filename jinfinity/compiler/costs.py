"""Estimates the FLOPs and memory traffic of operations, from a table of rules by primitive.

To price a new primitive, write a function from its `Op` to a `Cost` and add it to `_RULES`. To
price a new attention kernel, add a row to `_ATTENTION_KERNELS`.

XLA's own estimate is not used, because it needs a compilation, counts a loop's body only once, and
misses library calls.
"""

import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax

from jinfinity.compiler.graph import Op, Value, from_jaxpr
from jinfinity.compiler.slicing import is_elementwise
from jinfinity.core import compat

_FREE = ("broadcast_in_dim", "iota", "reshape", "slice", "squeeze", "stop_gradient")
# XLA fuses most elementwise operations, so only this share of their results is charged.
_FUSED_SHARE = 0.25


class Cost(NamedTuple):
    """The work that some operations take. Only matrix products count as FLOPs.

    Attributes:
        flops: FLOPs on operands of 32 bits or more.
        half_flops: FLOPs on narrower operands, which matrix units run faster.
        nbytes: Bytes read from and written to the device's memory.
    """

    flops: float = 0
    half_flops: float = 0
    nbytes: float = 0

    @property
    def has_products(self) -> bool:
        return bool(self.flops or self.half_flops)


def cost(ops: Iterable[Op]) -> Cost:
    """The total cost of `ops`."""
    each = (_RULES.get(op.name, _default)(op) for op in ops)
    return Cost(*map(sum, zip(*each, strict=True)))


def _default(op: Op) -> Cost:
    if compat.bodies(op.params):
        return _body(op)
    if is_elementwise(op):
        return Cost(nbytes=_FUSED_SHARE * _nbytes(*op.outputs))
    return _memory_bound(op)


def _nbytes(*values: Value) -> int:
    return sum(value.nbytes for value in values)


def _memory_bound(op: Op) -> Cost:
    return Cost(nbytes=_nbytes(*op.inputs, *op.outputs))


def _conversion(op: Op) -> Cost:
    """One that narrows a product's result must first read all of it back."""
    (source,), (result,) = op.inputs, op.outputs
    is_product = source.producer is not None and source.producer.name == "dot_general"
    read = source.nbytes if is_product and result.nbytes < source.nbytes else 0
    return Cost(nbytes=read + _default(op).nbytes)


def _lookup(op: Op) -> Cost:
    """A lookup reads only as much of its table as it writes."""
    return Cost(nbytes=2 * _nbytes(*op.outputs))


def _body(op: Op, times: int = 1) -> Cost:
    """A conditional counts as its costliest branch, and a loop of unknown length as one turn."""
    costliest = max((cost(from_jaxpr(body).ops) for body in compat.bodies(op.params)), key=sum)
    return _repeated(costliest, times)


def _scan(op: Op) -> Cost:
    """Its stacked results are first filled with zeros. Nothing is fused across the end of a turn.

    So each turn copies its rows into them, and reads and writes the sums that it carries.
    """
    body, carries = from_jaxpr(compat.body(op.params)), compat.scan_arity(op.params)[1]
    sums = (x for x in body.outputs[:carries] if x.producer and is_elementwise(x.producer))
    turn = cost(body.ops)
    turn = turn._replace(nbytes=turn.nbytes + 2 * _nbytes(*sums, *body.outputs[carries:]))
    turns = _repeated(turn, op.params["length"])
    return turns._replace(nbytes=turns.nbytes + _nbytes(*op.outputs[carries:]))


def _repeated(once: Cost, times: int) -> Cost:
    return Cost(*(times * x for x in once))


def _product(op: Op, multiply_adds: int) -> Cost:
    """An operand that is narrower than the type in which it multiplies is first copied in that."""
    width = max(value.dtype.itemsize for value in op.inputs[:2])
    if op.params.get("precision") is jax.lax.DotAlgorithmPreset.BF16_BF16_F32:
        width = 2
    copied = sum(x.size * width for x in op.inputs[:2] if x.dtype.itemsize < width)
    flops, nbytes = 2 * multiply_adds, _memory_bound(op).nbytes + 2 * copied
    return Cost(0, flops, nbytes) if width < 4 else Cost(flops, 0, nbytes)


def _dot(op: Op) -> Cost:
    (contracted, _), _ = op.params["dimension_numbers"]
    return _product(op, op.outputs[0].size * math.prod(op.inputs[0].shape[i] for i in contracted))


def _native_product(op: Op) -> Cost:
    """The kernel of `inference/products.py` reads its matrix once, and multiplies in float32."""
    x, matrix = op.inputs
    return Cost(2 * x.shape[0] * matrix.size, 0, _memory_bound(op).nbytes)


def _ragged_dot(op: Op) -> Cost:
    """Each row is multiplied by the matrix of one group only."""
    return _product(op, op.inputs[0].size * op.outputs[0].shape[-1])


def _routed_experts(op: Op) -> Cost:
    """The FLOPs are the active ones: a token meets only its own experts, and a tile its share.

    Each block of tokens is gathered, and so is a copy of its expert. The backward pass repeats two
    of the three products. It has up to three more for the tokens, and one for each trained matrix.
    """
    x, choices, _, *matrices = op.inputs[:6]
    held, width = matrices[0].shape[0], x.dtype.itemsize
    rows = choices.size * held / op.params["experts"]
    blocks = min(rows, rows / op.params["blocking"].heights[-1] + held / 2)
    products, copies = 3, 3
    if (moving := op.params.get("moving")) is not None:
        trained = sum(operand >= 3 for operand in moving)
        products, copies = 3 + 2 * (0 in moving) + trained, 4 + trained
    flops = 2 * products * rows * matrices[0].size / held
    nbytes = copies * (blocks * _nbytes(*matrices) / held + 2 * rows * x.shape[-1] * width)
    nbytes += 2 * _nbytes(*op.outputs)
    return Cost(0, flops, nbytes) if width < 4 else Cost(flops, 0, nbytes)


def _convolution(op: Op) -> Cost:
    kernel = op.inputs[1]
    features = kernel.shape[op.params["dimension_numbers"].rhs_spec[0]]
    return _product(op, op.outputs[0].size * kernel.size // max(features, 1))


def _custom_kernel(op: Op) -> Cost:
    """Its author's estimate if there is one. Otherwise, its arrays' bytes and any attention."""
    estimate = compat.kernel_estimate(op.params)
    flops, nbytes = estimate or (_attention_flops(op), _memory_bound(op).nbytes)
    # Scales and statistics are float32 even in a kernel that multiplies in 16 bits.
    floats = [value for value in op.inputs if value.is_inexact] or op.inputs
    largest = max(floats, key=lambda value: value.size, default=None)
    is_half = largest is not None and largest.dtype.itemsize < 4
    return Cost(0, flops, nbytes) if is_half else Cost(flops, 0, nbytes)


_RULES: dict[str, Callable[[Op], Cost]] = {
    **dict.fromkeys(_FREE, lambda op: Cost()),
    **dict.fromkeys(compat.KERNELS, _custom_kernel),
    "conv_general_dilated": _convolution,
    "convert_element_type": _conversion,
    "dot_general": _dot,
    "dynamic_slice": _lookup,
    "gather": _lookup,
    "native_product": _native_product,
    "ragged_dot_general": _ragged_dot,
    "routed_experts": _routed_experts,
    "routed_experts_gradient": _routed_experts,
    "scan": _scan,
    "shard_map": lambda op: _body(op, times=op.params["mesh"].size),
}


class _Attention(NamedTuple):
    """An attention kernel, whose first floating-point operands are the queries, keys and values.

    Attention runs matrix products over every pair of a query and a key that the mask lets through.
    The forward pass has two: the scores, and their weighted sum of the values. The backward pass
    has five: the scores again, and the gradients of the scores, queries, keys and values. So 32
    heads of 128 over 4,096 tokens with no mask take 2 * 2 * 32 * 128 * 4096**2 FLOPs forward.

    Attributes:
        label: A pattern that matches its `compat.kernel_label`.
        sequence_axis: The axis of the tokens, counted from the end since `vmap` adds axes in front.
        key_products: How many of its products run over the width of a key.
        value_products: How many run over the width of a value.
    """

    label: str
    sequence_axis: int
    key_products: int
    value_products: int


# The kernels that come with JAX, which state no cost themselves. The first match counts.
_ATTENTION_KERNELS = (
    # cuDNN.
    _Attention(r"^dot_product_attention_(fp8_)?fwd", -3, 1, 1),
    _Attention(r"^dot_product_attention_(fp8_)?bwd", -3, 3, 2),
    # `attention_mgpu`, whose kernels have no names of their own but name their grids' axes.
    _Attention(r" heads kv_seq batch$", -3, 2, 2),
    _Attention(r" anonymous .*heads q_seq batch$", -3, 2, 1),
    _Attention(r" heads q_seq batch$", -3, 1, 1),
    # Pallas' attention for Triton, which jax 0.10 has.
    _Attention(r" mha_forward", -3, 1, 1),
    _Attention(r" mha_backward", -3, 4, 3),
    # Splash and flash attention for TPUs.
    _Attention(r" (splash_m[hq]a_fwd|_flash_attention_kernel)", -2, 1, 1),
    _Attention(r" (splash_m[hq]a|_flash_attention)_dkv", -2, 2, 2),
    _Attention(r" (splash_m[hq]a|_flash_attention)_dq", -2, 2, 1),
)


def _attention_flops(op: Op) -> float:
    """The FLOPs of a custom kernel if it is a known attention kernel, and otherwise 0."""
    label = compat.kernel_label(op.name, op.params)
    kernel = next((x for x in _ATTENTION_KERNELS if re.search(x.label, label)), None)
    operands = [value for value in op.inputs if value.is_inexact and len(value.shape) > 1]
    if kernel is None or len(operands) < 3:
        return 0
    query, key, value = operands[:3]
    options = compat.attention_options(op.params)
    axis = -2 if options.has_heads_first else kernel.sequence_axis
    if min(len(query.shape), len(key.shape)) < -axis or not query.size:
        return 0
    seen = _keys_seen(query.shape[axis], key.shape[axis], options)
    width = kernel.key_products * query.shape[-1] + kernel.value_products * value.shape[-1]
    return 2 * (query.size // query.shape[-1]) * seen * width


def _keys_seen(queries: int, keys: int, options: compat.AttentionOptions) -> float:
    """How many keys a query attends to, on average."""
    if not options.is_causal and not options.window:
        return keys
    # Query i sees i + 1 keys, until there are `most`.
    most = min(keys, options.window or keys)
    growing = min(queries, most)
    return (growing * (growing + 1) / 2 + (queries - growing) * most) / queries
