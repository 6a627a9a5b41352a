"""A convolution whose kernel is over the budget is tiled, however it is grouped."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jinfinity.compiler.graph import trace
from jinfinity.compiler.tiling import Tiler
from jinfinity.core.boxes import Grid
from support.problems import features, normal
from support.reference import Problem, adamw, assert_close, assert_same_run, resident, streamed


def of_module(model, shape):
    return Problem(
        lambda params, x: jnp.square(model.apply(params, x)).mean(),
        lambda: model.init(jax.random.key(0), features(0, shape)),
        lambda step: (features(step, shape),),
    )


def positional():
    """As in wav2vec2: grouped, with a kernel that is normalised at each position."""

    def loss_fn(params, x):
        norm = jnp.linalg.norm(params["v"], axis=(0, 1))
        kernel = (params["v"] / norm * params["g"]).T
        numbers = ("NWC", "WIO", "NWC")
        y = lax.conv_general_dilated(x, kernel, (1,), "SAME", None, None, numbers, 4)
        return jnp.square(y).mean()

    return Problem(
        loss_fn,
        lambda: {"v": normal(0, 128, 32, 16), "g": jnp.ones(16)},
        lambda step: (features(step, (1, 4, 128)),),
    )


class Mixers(nn.Module):
    """As in Mamba2: each layer has a causal depthwise convolution, whose kernel is small."""

    @nn.compact
    def __call__(self, x):
        for _ in range(4):
            hidden = nn.Conv(192, (4,), padding="CAUSAL", feature_group_count=192)(nn.Dense(192)(x))
            x = x + nn.Dense(x.shape[-1])(jnp.tanh(hidden))
        return x


PROBLEMS = {
    "depthwise": lambda: of_module(Mixers(), (1, 3, 32)),
    "positional": positional,
    "depthwise with two outputs": lambda: of_module(
        nn.Conv(512, (32,), feature_group_count=256), (1, 1, 256)
    ),
    "two large groups": lambda: of_module(nn.Conv(200, (3,), feature_group_count=2), (1, 3, 256)),
    "transposed": lambda: of_module(
        nn.ConvTranspose(128, (4,), (2,), transpose_kernel=True), (1, 2, 128)
    ),
}
USUAL = "depthwise with two outputs"


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x == USUAL else pytest.mark.exhaustive) for x in PROBLEMS],
)
def test_training_follows_the_plain_loop(name, tmp_path):
    problem = PROBLEMS[name]()
    budget, tiers = problem.weight_bytes // 2, {"param_tier": "nvme", "optimizer_tier": "nvme"}
    run = streamed(problem, adamw(), 3, device_memory=budget, nvme_dir=tmp_path, **tiers)
    assert_same_run(run, resident(problem, adamw(), 3))
    assert run.stats.device.peak_bytes <= budget


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(x, marks=pytest.mark.exhaustive) for x in range(4, 32))]
)
def test_tiles_give_the_whole_convolution(seed):
    rng = np.random.default_rng(seed)
    groups, outputs, inputs = (int(rng.integers(low, 5)) for low in (2, 1, 2))
    by_feature, by_batch = (groups, 1) if seed % 4 else (1, groups)
    sizes = {
        "N": 2 * by_batch,
        "C": inputs * by_feature,
        "O": outputs * groups,
        "I": inputs,
        "W": 3,
    }
    numbers = tuple("".join(rng.permutation(list(axes))) for axes in ("NCW", "OIW", "NCW"))
    x, kernel = (features(seed, tuple(sizes[x] for x in axes)) for axes in numbers[:2])
    dilations = [(int(x),) for x in rng.integers(1, 3, 2)]

    def convolve(kernel, x):
        options = (*dilations, numbers, by_feature, by_batch)
        return lax.conv_general_dilated(x, kernel, (1,), [(2, 1)], *options)

    graph, _ = trace(convolve, kernel, x)
    # From one input of one output feature to half of the kernel.
    limit = 12 * int(rng.integers(1, max(kernel.size // 6, 2)))
    tiler = Tiler(graph.inputs[:1], limit, [Grid.uncut(kernel.shape)], fixed=False)
    tiled = tiler.rewrite(graph)
    tiles = [op.inputs[1] for op in tiled.ops if op.name == "conv_general_dilated"]
    assert max(tile.nbytes for tile in tiles) <= limit
    assert_close(jax.jit(tiled)(kernel, x)[0], convolve(kernel, x))
