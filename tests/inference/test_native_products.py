"""The native kernel for decoding's products, against NumPy, and the stages that use it."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jinfinity as ji
from jinfinity import _native
from jinfinity.compiler.graph import trace
from jinfinity.inference import products
from jinfinity.inference.decoding import Decoder
from jinfinity.models import from_pretrained
from jinfinity.optim import native
from support.hf_models import GPT2, LLAMA, logits_of, random_tensors, save

BFLOAT16 = ml_dtypes.bfloat16


def projected(x, matrix, is_transposed, **options):
    """`x @ matrix.T`, with a guard on each side of the result."""
    stored = np.ascontiguousarray(matrix.T if is_transposed else matrix).reshape(-1)
    stored = stored.view(np.uint16) if stored.dtype == BFLOAT16 else stored
    memory = np.full(len(x) * len(matrix) + 32, -7, np.float32)
    options |= {"inputs": x.shape[1], "is_transposed": is_transposed}
    _native.project(memory[16:-16], x.reshape(-1), stored, **options)
    assert (np.r_[memory[:16], memory[-16:]] == -7).all()
    return memory[16:-16].reshape(len(x), -1)


@pytest.mark.quick
@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize("is_transposed", [False, True])
def test_small_integers_give_the_exact_product_in_any_shape(instruction_set, is_transposed):
    rng = np.random.default_rng(0)
    for dtype in [np.float32, np.float16, BFLOAT16] * 20:
        rows, inputs, outputs = (int(x ** rng.random()) for x in (80, 700, 3000))
        x, matrix = (rng.integers(-9, 10, (count, inputs)) for count in (rows, outputs))
        options = {"instruction_set": instruction_set, "threads": int(rng.integers(1, 4))}
        found = projected(x.astype("f"), matrix.astype(dtype), is_transposed, **options)
        np.testing.assert_array_equal(found, x @ matrix.T)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_rows_bits_depend_on_neither_the_other_rows_nor_the_threads(is_transposed):
    rng = np.random.default_rng(0)
    x, matrix = rng.standard_normal((19, 333), "f"), rng.standard_normal((2500, 333), "f")
    together = projected(x, matrix, is_transposed, threads=3)
    alone = [projected(row[None], matrix, is_transposed, threads=1)[0] for row in x]
    np.testing.assert_array_equal(together, alone)
    np.testing.assert_allclose(together, x.astype("d") @ matrix.T, atol=1e-4)


@pytest.mark.parametrize(
    ("sizes", "inputs"), [((6, 8, 12), 0), ((6, 9, 12), 4), ((6, 8, 13), 4), ((5, 8, 12), 4)]
)
def test_operands_whose_sizes_disagree_are_refused(sizes, inputs):
    with pytest.raises(ValueError, match=r"inputs|elements"):
        _native.project(*(np.zeros(size, "f") for size in sizes), inputs=inputs)


@pytest.mark.parametrize(
    ("fn", "rows", "count"),
    [
        (lambda x, w: x @ w.astype("f"), 3, 1),
        (lambda x, w: jnp.einsum("ri,oi->ro", x.astype(BFLOAT16), w.astype(BFLOAT16)), 3, 0),
        (lambda x, w: jnp.einsum("ri,oi->ro", x.astype(np.float16), w), 3, 1),
        (lambda x, w: x @ (2 * w), 3, 0),
        (lambda x, w: x @ w.astype("f"), products.MOST_ROWS + 1, 0),
    ],
    ids=["widened", "rounded", "as it is", "computed", "many rows"],
)
def test_only_a_few_rows_by_an_unchanged_matrix_go_to_the_kernel(fn, rows, count):
    rng = np.random.default_rng(0)
    operands = rng.integers(-2, 3, (rows, 400)).astype("f"), rng.integers(-2, 3, (400, 400))
    x, w = operands[0], operands[1].astype(np.float16)
    graph = products.with_native_products(trace(fn, x, w)[0])
    assert [op.name for op in graph.ops].count("native_product") == count
    (found,), expected = jax.jit(graph)(x, w), fn(jnp.asarray(x), jnp.asarray(w))
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("config", "dtype", "device_memory"),
    [(LLAMA, BFLOAT16, "1GiB"), pytest.param(GPT2, "f", "96KiB", marks=pytest.mark.exhaustive)],
)
def test_decoding_multiplies_by_the_files_type_and_gives_xlas_logits(
    config, dtype, device_memory, tmp_path, monkeypatch
):
    monkeypatch.setattr(products, "_LEAST_BYTES", 0)
    types, project = [], native.project

    def watched(result, x, matrix, **options):
        types.append(matrix.dtype)
        project(result, x, matrix, **options)

    monkeypatch.setattr(native, "project", watched)
    tensors = {name: x.astype(dtype) for name, x in random_tensors(config).items()}
    model, text = from_pretrained(save(tmp_path, config, tensors)), np.array([[5, 9, 2, 7]])
    decoder = Decoder(model, text[:, :3], 1, ji.Config(device_memory=device_memory))
    seen = [decoder.logits[0]]
    types.clear()
    decoder.append(text[:, 3])
    decoder.close()
    assert set(types) == {np.dtype(dtype)}
    assert len(types) > 4 * model.config.layers
    np.testing.assert_allclose([*seen, decoder.logits[0]], logits_of(model, text)[0, 2:], atol=2e-5)
