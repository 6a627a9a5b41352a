"""Gives decoding's matrix products to the native kernel, on the CPU backend.

A pass multiplies a few rows by each matrix, so its time is that of reading the matrices. XLA first
writes a float32 copy of a 16-bit one, and packs a float32 one if there are several rows. Either
takes several times as long as reading it once, which is all that the kernel does.

The rewrite applies to a stage, so the compiler has already tiled the products as it does any other.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jinfinity.compiler.graph import Graph, Op, Value, needed
from jinfinity.core.sizes import KiB
from jinfinity.memory import device as transfers
from jinfinity.optim import native

MOST_ROWS = 32
"""With more rows the arithmetic takes longer than the reading, and XLA is as fast."""

# A smaller matrix stays in the cache while XLA copies it, and is not worth a callback.
_LEAST_BYTES = 256 * KiB


def is_available(device: jax.Device) -> bool:
    return native.IS_COMPILED and not transfers.has_link(device)


def with_native_products(graph: Graph) -> Graph:
    """`graph` with the kernel in place of each product of a few rows by one of its inputs."""
    inputs = set(graph.inputs)
    ops = [_replaced(op, inputs) if op.name == "dot_general" else op for op in graph.ops]
    return Graph(graph.inputs, needed(ops, graph.outputs), graph.outputs)


def _replaced(op: Op, inputs: set[Value]) -> Op:
    x, matrix = op.inputs
    while matrix not in inputs and (source := _widened_from(matrix)):
        matrix = source
    (x_axes, matrix_axes), (batch_axes, _) = op.params["dimension_numbers"]
    is_plain = len(x.shape) == len(matrix.shape) == 2 and tuple(x_axes) == (1,) and not batch_axes
    if not (is_plain and matrix in inputs and 0 < x.shape[0] <= MOST_ROWS):
        return op
    (result,) = op.outputs
    has_floats = all(value.dtype in native.KERNEL_TYPES for value in (x, matrix, result))
    if not has_floats or matrix.nbytes < _LEAST_BYTES:
        return op
    params = {"is_transposed": tuple(matrix_axes) == (0,), "dtype": result.dtype}
    return replace(op, primitive=_PRODUCT, params=params, inputs=(x, matrix))


def _widened_from(value: Value) -> Value | None:
    """The value of which this one is an exact conversion, if there is one."""
    if value.producer is None or value.producer.name != "convert_element_type":
        return None
    (source,) = value.producer.inputs
    return source if value.dtype == np.float32 and source.dtype in native.KERNEL_TYPES else None


def _result_type(x: Any, matrix: Any, *, is_transposed: bool, dtype: np.dtype) -> Any:
    return x.update(shape=(x.shape[0], matrix.shape[is_transposed]), dtype=dtype, weak_type=False)


def _product(x: jax.Array, matrix: jax.Array, *, is_transposed: bool, dtype: np.dtype) -> jax.Array:
    def run(_: object, *buffers: Any) -> None:
        native.project(*map(np.asarray, buffers), is_transposed=is_transposed)

    like = jax.ShapeDtypeStruct((x.shape[0], matrix.shape[is_transposed]), np.float32)
    return buffer_callback(run, like)(x.astype(np.float32), matrix).astype(dtype)


# `compiler/costs.py` knows it by name.
_PRODUCT = Primitive("native_product")
_PRODUCT.def_abstract_eval(_result_type)
mlir.register_lowering(_PRODUCT, mlir.lower_fun(_product, multiple_results=False))
