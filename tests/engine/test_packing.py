"""Frozen leaves that are narrower than a byte, as in 4-bit LoRA."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jinfinity as ji
from jinfinity.core.boxes import slices, whole
from jinfinity.engine import packing
from support import problems
from support.reference import adamw, assert_close, assert_same_bits, to_numpy

DTYPES = [jnp.int4, jnp.uint4, jnp.int2, jnp.uint2, jnp.float4_e2m1fn]
TABLE = np.tanh(np.linspace(-1, 1, 16, dtype=np.float32))
exhaustive = pytest.mark.exhaustive


def codes(shape, dtype, seed=0):
    count = 2 ** jax.dtypes.itemsize_bits(dtype)
    return np.asarray(np.random.default_rng(seed).integers(count, size=shape), np.uint8).view(dtype)


def by_scales(layer):
    """Each group of rows has a scale for each column."""
    q, scale = layer["q"].astype(np.float32), layer["scale"]
    return (q.reshape(len(scale), -1, q.shape[1]) * scale[:, None]).reshape(q.shape)


def by_table(layer):
    """As NF4 is read."""
    return by_scales(layer | {"q": jnp.asarray(TABLE)[layer["q"].astype(np.int32)]})


def lora(dtype, dequantize=by_scales, layers=1, width=255):
    """A stack of quantized layers of an odd width, with a trained bias and low-rank product."""
    rng = np.random.default_rng(0)
    shapes = {"scale": (3, width), "a": (width, 1), "b": (1, width)}
    params = {x: rng.normal(0, 0.01, (layers, *y)).astype(np.float32) for x, y in shapes.items()}

    def apply(params, x):
        def block(x, layer):
            return jnp.tanh(x @ dequantize(layer) + x @ layer["a"] @ layer["b"]), None

        return jax.lax.scan(block, x, params)[0]

    return params | {"q": codes((layers, width, width), dtype)}, apply


def only_lora(optimizer):
    def labels(params):
        assert params["q"].dtype in DTYPES
        assert params["q"].shape[-1] == params["q"].shape[-2]
        return {name: "trained" if name in ("a", "b") else "frozen" for name in params}

    return optax.partition({"trained": optimizer, "frozen": optax.set_to_zero()}, labels)


def plain_run(params, loss_fn, batches):
    @jax.jit
    def step(trained, state, x):
        loss, grads = jax.value_and_grad(lambda trained: loss_fn(params | trained, x))(trained)
        updates, state = optimizer.update(grads, state, trained)
        return optax.apply_updates(trained, updates), state, loss

    optimizer, trained = adamw(clip=True), {name: params[name] for name in "ab"}
    state, losses = optimizer.init(trained), []
    for x in batches:
        trained, state, loss = step(trained, state, x)
        losses.append(loss)
    return losses, params | trained


@pytest.mark.quick
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_box_survives_packing(dtype):
    rng = np.random.default_rng(0)
    arrays = [codes(shape, dtype) for shape in [(), (1,), (0, 3), (3, 8), (2, 3, 7)]]
    likes = [jax.ShapeDtypeStruct(x.shape, dtype) for x in arrays]
    lazy = packing.packed(dict(enumerate(arrays))).values()
    unpacked = jax.jit(lambda xs: list(map(packing.unpack, xs, likes)))([x[...] for x in lazy])
    assert_same_bits(unpacked, arrays)
    for array, stored, like in zip(arrays, lazy, likes, strict=True):
        for _ in range(10 if array.size else 0):
            box = tuple(tuple(sorted(rng.choice(n + 1, 2, False))) for n in array.shape)
            values = packing.read_values(stored.read, dtype, box)
            np.testing.assert_array_equal(values, array[slices(box)], strict=True)
        assert packing.unpacked_part(like, whole(stored.shape), None)[0] == whole(array.shape)


@pytest.mark.parametrize(
    ("dtype", "dequantize", "layers", "devices"),
    [
        (jnp.uint4, by_scales, 8, 1),
        pytest.param(jnp.int4, by_scales, 1, 1, marks=exhaustive),
        pytest.param(jnp.int4, by_scales, 8, 2, marks=exhaustive),
        pytest.param(jnp.int2, by_scales, 8, 1, marks=exhaustive),
        pytest.param(jnp.uint2, by_scales, 8, 1, marks=exhaustive),
        pytest.param(jnp.float4_e2m1fn, by_scales, 8, 1, marks=exhaustive),
        pytest.param(jnp.uint4, by_table, 8, 1, marks=exhaustive),
    ],
)
def test_lora_follows_the_plain_loop_through_a_checkpoint(
    dtype, dequantize, layers, devices, tmp_path
):
    params, apply = lora(dtype, dequantize, layers, 255 if layers > 1 else 1023)
    batches = [problems.features(step, (2, params["q"].shape[-1])) for step in range(3)]
    packed = params["q"].size * jax.dtypes.itemsize_bits(dtype) // 8
    weights = packed + sum(params[name].nbytes for name in ("scale", "a", "b"))

    def loss_fn(params, x):
        return jnp.square(apply(params, x) - x).mean()

    tiers = {"param_tier": "nvme", "optimizer_tier": "nvme"}
    config = ji.Config(device_memory=weights // 2, nvme_dir=tmp_path, **tiers)
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("data",))
    with ji.Engine(loss_fn, params, only_lora(adamw(clip=True)), config, mesh=mesh) as engine:
        losses = [engine.step(x).loss for x in batches[:2]]
        # Each weight crosses the link for the forward and for the backward pass.
        assert engine.stats().device.written_bytes < 2 * 2.5 * weights
        engine.save(tmp_path / "saved")
        engine.restore(tmp_path / "saved")
        assert_same_bits(engine.params["q"], params["q"])
        losses.append(engine.step(batches[2]).loss)
        actual = to_numpy(engine.params)
        assert_same_bits(engine.params["q"][-1, 5:9, 3:8], params["q"][-1, 5:9, 3:8])
    expected_losses, expected = plain_run(params, loss_fn, batches)
    assert_same_bits(actual.pop("q"), expected.pop("q"))
    assert_close((losses, actual), (expected_losses, expected))
    with ocp.PyTreeCheckpointer() as checkpointer:
        saved = checkpointer.restore(tmp_path / "saved" / "2" / "params")["q"]
    np.testing.assert_array_equal(saved.astype(np.float32), params["q"].astype(np.float32))


@pytest.mark.parametrize("is_function", [False, True])
def test_a_stream_shows_the_original_type_whatever_it_computes_in(is_function):
    params = {"int": codes((3, 5), jnp.int4), "float": codes((), jnp.float4_e2m1fn, 1)}
    config = ji.Config(compute_dtype="bfloat16")
    with ji.stream(lambda x: x, (lambda: params) if is_function else params, config) as forward:
        for name, leaf in forward().items():
            np.testing.assert_array_equal(leaf, params[name], strict=True)


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.float4_e2m1fn])
def test_an_optimizer_that_touches_a_packed_leaf_is_refused(dtype):
    params, _ = lora(dtype, width=3)
    frozen = only_lora(optax.sgd(0.1))
    clipped = optax.chain(optax.clip_by_global_norm(1.0), frozen)
    for optimizer in (optax.adam(0.1), optax.sgd(0.1), optax.trace(0), clipped):
        with pytest.raises(ji.Error, match=r"computes? with q, .* frozen.*set_to_zero"):
            ji.Engine(lambda params, x: x, params, optimizer)
    ji.Engine(lambda params, x: x, params, frozen, ji.Config(compute_dtype="float16")).close()
