"""Budgets on stand-ins for accelerators, which report what XLA's allocator would."""

import re
from dataclasses import dataclass

import jax
import numpy as np
import optax
import pytest

import jinfinity as ji
from jinfinity.memory.budgets import budgets

pytestmark = pytest.mark.quick

GiB = 1 << 30
NEW, OLD = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"


@dataclass
class Card:
    """One of 80 GiB."""

    used: int = 0
    share: float | None = 0.75
    platform: str = "gpu"

    def memory_stats(self):
        return self.share and {"bytes_limit": int(80 * GiB * self.share), "bytes_in_use": self.used}


@pytest.fixture(autouse=True)
def _no_fraction(monkeypatch):
    monkeypatch.delenv(NEW, raising=False)
    monkeypatch.delenv(OLD, raising=False)


def budget(size, *cards):
    return budgets(ji.Config(device_memory=size), cards).device_memory


def refusal(size, *cards):
    with pytest.raises(ji.BudgetError) as caught:
        budget(size, *cards)
    return str(caught.value)


def test_the_default_is_a_share_of_what_the_fullest_card_has_free():
    assert budget(None, Card()) == 54 * GiB
    assert budget(None, Card(), Card(used=30 * GiB), Card(used=GiB)) == 27 * GiB
    for used in np.random.default_rng(0).integers(60 * GiB, size=200).tolist():
        assert 0.89 < budget(None, Card(used)) / (60 * GiB - used) < 0.93


@pytest.mark.parametrize("weights", [0, 16 * GiB])
def test_small_arrays_do_not_change_the_default(weights):
    assert len({budget(None, Card(weights + more)) for more in (0, 256, 200 << 20)}) == 1


def test_a_budget_may_take_all_that_is_free_and_no_more():
    assert budget(44 * GiB, Card(used=16 * GiB)) == 44 * GiB
    message = refusal(44 * GiB, Card(), Card(used=16 * GiB + 256))
    assert re.search(r"is 44.0 GiB.* has 60.0 GiB.* hold 16.1 GiB.*pass params as", message)


@pytest.mark.parametrize("name", [None, NEW, OLD])
def test_each_way_out_of_a_refusal_works(name, monkeypatch):
    if name:
        monkeypatch.setenv(name, "0.75")
    message = refusal("71GiB", Card(used=GiB))
    assert "free those arrays" not in message
    assert budget(re.search(r"Lower device_memory to (.*?),", message)[1], Card(used=GiB))
    # JAX does not start with both names set, so the advice must use the one that is.
    variable, share = re.search(r"set (\w+)=([\d.]+) ", message).groups()
    assert variable == (name or NEW)
    assert budget("71GiB", Card(GiB, float(share))) == 71 * GiB


def test_a_larger_fraction_is_not_advised_where_it_cannot_help():
    assert f"{NEW}=" not in refusal("79GiB", Card())
    assert "FRACTION" not in refusal("61GiB", Card(platform="tpu"))


def test_a_card_that_reports_nothing_needs_a_budget_and_takes_any():
    assert budget("1TiB", Card(share=None)) == 1 << 40
    with pytest.raises(ji.Error, match="Set device_memory"):
        budget(None, Card(share=None))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_training_without_the_cpu_backend_is_refused_at_once(platform):
    params, before = {"w": np.ones(3, np.float32)}, jax.config.jax_platforms
    # The backends start first, so that the setting is only read and no accelerator is sought.
    jax.devices()
    jax.config.update("jax_platforms", platform)
    try:
        with pytest.raises(ji.Error, match=f"Set JAX_PLATFORMS={platform},cpu"):
            ji.Engine(lambda p, x: p["w"] @ x, params, optax.sgd(1))
        with pytest.raises(ji.Error, match=f"Set JAX_PLATFORMS={platform},cpu"):
            ji.offload(optax.adam(1))
        with pytest.raises(ji.Error, match=f"Set JAX_PLATFORMS={platform},cpu"):
            ji.plan(lambda p, x: p["w"] @ x, params, optax.sgd(1), ji.Config(), params["w"])
        ji.offload(optax.adam(1), pure=True)
        ji.stream(lambda p, x: p["w"] @ x, params).close()
    finally:
        jax.config.update("jax_platforms", before)


@pytest.fixture
def container(monkeypatch):
    monkeypatch.setattr("jinfinity.memory.cgroups.memory_limits", lambda root: [2 * GiB])


@pytest.mark.parametrize("name", ["host_memory", "device_memory"])
@pytest.mark.parametrize("size", ["900TiB", "300GiB"])
def test_a_budget_that_cannot_be_meant_is_refused_with_one_that_works(name, size, container):
    params, config = {"w": np.ones(3, np.float32)}, ji.Config(**{name: size})
    makers = [
        lambda config: ji.Engine(lambda p, x: p["w"] @ x, params, optax.sgd(1), config).close(),
        lambda config: ji.stream(lambda p, x: p["w"] @ x, params, config).close(),
    ]
    makers += [lambda config: ji.offload(optax.adam(1), config)] * (name == "host_memory")
    for make in makers:
        with pytest.raises(ji.BudgetError, match=rf"{name} is \d00.0 .iB.* 2.0 GiB") as caught:
            make(config)
        make(ji.Config(**{name: re.search(rf"Lower {name} to (.*?),", str(caught.value))[1]}))
    ji.plan(lambda p, x: p["w"] @ x, params, optax.sgd(1), config, params["w"])


def test_a_generous_budget_is_kept_with_a_warning(container):
    with pytest.warns(UserWarning, match="host_memory.* 2.0 GiB"):
        assert budgets(ji.Config(host_memory="48GiB"), [Card()]).host_memory == 48 * GiB
    config = ji.Config(device_memory="600MiB", host_memory="1GiB")
    budgets(config, jax.devices()[:1])
    budgets(config, [Card()] * 8, neighbours=2)
    for devices, neighbours in ((jax.devices()[:2], 1), ([Card()], 3)):
        with pytest.warns(UserWarning, match="host_memory"):
            budgets(config, devices, neighbours)
