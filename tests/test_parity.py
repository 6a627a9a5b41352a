"""Promise 1 on every tier: the engine's run is that of plain JAX and optax."""

import functools
import itertools

import problems
import pytest
from reference import adamw, assert_same_bits, assert_same_run, resident, streamed

PROBLEMS = {"linen": problems.linen_transformer, "nnx": problems.nnx_model}
TIERS = ("device", "host", "nvme")
# Room for any tier to be forced, while the host's budget still cuts the models and tiles the head.
BUDGETS = {"device_memory": "4MiB", "host_memory": "1.4MiB"}


@functools.cache
def expected(model, clip):
    return resident(PROBLEMS[model](), adamw(clip=clip), 5)


@pytest.mark.parametrize("clip", [False, True], ids=["plain", "clipped"])
@pytest.mark.parametrize(("param_tier", "optimizer_tier"), itertools.product(TIERS, TIERS))
@pytest.mark.parametrize("model", PROBLEMS)
def test_every_pair_of_tiers_follows_optax(model, param_tier, optimizer_tier, clip, tmp_path):
    tiers = {"param_tier": param_tier, "optimizer_tier": optimizer_tier}
    run = streamed(PROBLEMS[model](), adamw(clip=clip), 5, nvme_dir=tmp_path, **tiers, **BUDGETS)
    assert_same_run(run, expected(model, clip))
