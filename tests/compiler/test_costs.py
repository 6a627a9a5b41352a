"""Each cost rule gives the FLOPs and bytes that are worked out here from the shapes."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from jinfinity.compiler import costs
from jinfinity.compiler.costs import Cost, cost
from jinfinity.compiler.graph import trace

pytestmark = pytest.mark.quick


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def cost_of(fn, *args):
    return cost(trace(fn, *args)[0].ops)


def convolution(groups):
    numbers = ("NWC", "WIO", "NWC")
    return lambda x, kernel: lax.conv_general_dilated(
        x, kernel, (1,), "VALID", dimension_numbers=numbers, feature_group_count=groups
    )


def scan_of_seven(x, w):
    return lax.scan(lambda x, _: (x @ w, None), x, length=7)[0]


def one_product_or_two(index, x, w):
    return lax.switch(index, [lambda: x @ w, lambda: x @ w @ w, lambda: -x])


def while_loop(x, w):
    return lax.while_loop(lambda x: x[0, 0] > 0, lambda x: x @ w, x)


def rows_on_two_devices(x, w):
    rows, mesh = PartitionSpec("data"), AbstractMesh((2,), ("data",))
    specs = {"in_specs": (rows, PartitionSpec()), "out_specs": rows}
    return jax.shard_map(jnp.matmul, mesh=mesh, check_vma=False, **specs)(x, w)


def three_rows(table, indices):
    return lax.gather(table, indices, lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 5))


X, W = array(2, 5), array(5, 5)
INDEX = array(dtype=jnp.int32)
# X @ W has 10 results of 5 multiply-adds each. It reads 10 + 25 floats and writes 10.
FLOPS, BYTES = 2 * 10 * 5, 4 * (10 + 25 + 10)

CASES = {
    "product": (jnp.matmul, [X, W], (FLOPS, 0, BYTES)),
    "bfloat16 product": (
        jnp.matmul,
        [array(2, 5, dtype=jnp.bfloat16), array(5, 5, dtype=jnp.bfloat16)],
        (0, FLOPS, BYTES / 2),
    ),
    # The narrow operand is read, and its wide copy is written.
    "mixed product": (lax.dot, [array(2, 5, dtype=jnp.bfloat16), W], (FLOPS, 0, BYTES + 6 * 10)),
    "batched product over two axes": (
        lambda x, y: lax.dot_general(x, y, (((2, 3), (1, 2)), ((0,), (0,)))),
        [array(3, 2, 4, 5), array(3, 4, 5, 7)],
        (2 * (3 * 2 * 7) * (4 * 5), 0, 4 * (120 + 420 + 42)),
    ),
    # Each of 6 rows meets one of the 3 experts.
    "ragged product": (
        lax.ragged_dot,
        [array(6, 5), array(3, 5, 7), array(3, dtype=jnp.int32)],
        (2 * 6 * 5 * 7, 0, 4 * (30 + 105 + 3 + 42)),
    ),
    # 8 positions of 6 features, each from 3 positions of 4 features, or of 2 if grouped.
    "convolution": (
        convolution(groups=1),
        [array(1, 10, 4), array(3, 4, 6)],
        (2 * (8 * 6) * (3 * 4), 0, 4 * (40 + 72 + 48)),
    ),
    "grouped convolution": (
        convolution(groups=2),
        [array(1, 10, 4), array(3, 2, 6)],
        (2 * (8 * 6) * (3 * 2), 0, 4 * (40 + 36 + 48)),
    ),
    "scan": (scan_of_seven, [X, W], (7 * FLOPS, 0, 7 * BYTES)),
    "stacking scan": (lambda xs: lax.map(jnp.sum, xs), [X], (0, 0, 2 * 4 * (5 + 1) + 3 * 4 * 2)),
    "while loop": (while_loop, [X, W], (FLOPS, 0, BYTES)),
    # The one further byte is for clamping the index.
    "switch": (one_product_or_two, [INDEX, X, W], (2 * FLOPS, 0, 2 * BYTES + 1)),
    "shard_map": (rows_on_two_devices, [array(4, 5), W], (2 * FLOPS, 0, 2 * BYTES)),
    "gather": (three_rows, [array(1000, 5), array(3, 1, dtype=jnp.int32)], (0, 0, 2 * 4 * 15)),
    "dynamic slice": (
        lambda x, i: lax.dynamic_slice(x, [i], [3], allow_negative_indices=False),
        [array(1000), INDEX],
        (0, 0, 2 * 4 * 3),
    ),
    "elementwise": (lambda x: jnp.tanh(x) * x, [X], (0, 0, 2 * 4 * 10 / 4)),
    "cast": (lambda x: x.astype(jnp.bfloat16), [X], (0, 0, 2 * 10 / 4)),
    "reduction": (lambda x: x.sum(1), [X], (0, 0, 4 * (10 + 2))),
    "free": (lambda x: lax.stop_gradient(x).reshape(10)[None, 2:6], [X], (0, 0, 0)),
    "unknown kernel": (lambda x: jax.ffi.ffi_call("absent", W)(x), [X], (0, 0, 4 * (10 + 25))),
}


@pytest.mark.parametrize("name", CASES)
def test_a_rule_matches_arithmetic_on_the_shapes(name):
    fn, args, expected = CASES[name]
    assert cost_of(fn, *args) == expected


def test_one_entry_prices_a_new_primitive_wherever_it_lies(monkeypatch):
    def sorts(x):
        return lax.scan(lambda x, _: (lax.sort(x), None), x, length=3)[0]

    assert cost_of(sorts, X) == (0, 0, 3 * 4 * (10 + 10))
    monkeypatch.setitem(costs._RULES, "sort", lambda op: Cost(flops=op.inputs[0].size))
    assert cost_of(sorts, X) == (3 * 10, 0, 0)
