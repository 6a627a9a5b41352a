"""Promise 2, by the operating system's count for a whole process, from import to exit."""

import os
import subprocess
import sys

import pytest

LIMIT_MIB = 64 + 64 + 600
SCRIPT = """
import sys
import jax, jax.numpy as jnp, numpy as np, optax
import jinfinity as ji

model, mode, nvme_dir = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2 if mode == "mesh" else 1)
key, x = jax.random.key(0), np.ones((8, 1024), np.float32)
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
if model == "layers":
    # 512 MiB of weights, so 1.5 GiB with the moments.
    def init():
        return [jax.random.normal(jax.random.fold_in(key, i), (1024, 1024)) for i in range(128)]

    def loss_fn(params, x):
        for w in params:
            x = x + jnp.tanh(x @ w / 32) / 8
        return jnp.square(x).mean()
else:
    # 768 MiB in one leaf.
    def init():
        return jax.random.normal(key, (1024, 192 * 1024))

    def loss_fn(w, x):
        return jnp.square(jnp.tanh(x[:1] @ w / 32) @ w.T).mean()

if mode == "resident":
    params = jax.jit(init)()
    state = optimizer.init(params)
    updates, state = optimizer.update(jax.grad(loss_fn)(params, x), state, params)
    jax.block_until_ready(optax.apply_updates(params, updates))
elif mode == "offload":
    # 3 GiB of moments and pending updates, for 64 MiB of the caller's weights at a time.
    config = ji.Config(host_memory="64MiB", nvme_dir=nvme_dir, delayed_update=True)
    tx = ji.offload(optimizer, config)
    params = [jnp.ones((1024, 1024))] * 16
    for state in [tx.init(params) for _ in range(16)]:
        for _ in range(2):
            updates, state = tx.update(params, state, params)
        assert updates[0][0, 0] < 0
else:
    settings = {
        "mixed": {"compute_dtype": "bfloat16", "delayed_update": True, "delayed_update_after": 1},
        "muon": {},
        "mesh": {"device_memory": "32MiB"},
    }.get(mode, {"nvme_io": mode})
    optimizer = optax.contrib.muon(1e-2, ns_steps=1) if mode == "muon" else optimizer
    settings = {"device_memory": "64MiB", "host_memory": "64MiB", "nvme_dir": nvme_dir} | settings
    mesh = jax.make_mesh((2,), ("data",)) if mode == "mesh" else None
    with ji.Engine(loss_fn, init, optimizer, ji.Config(**settings), mesh=mesh) as engine:
        losses = [engine.step(x).loss for _ in range(2)] + [engine.apply(loss_fn, x)]
        assert losses[0] > losses[1] > losses[2], losses
        assert np.isfinite(jax.tree.leaves(engine.params)[-1][-2:]).all()
"""
# A child's count starts from its parent's size, so the measured process gets a small parent.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the promise is measured on Linux")
@pytest.mark.parametrize(
    ("model", "mode"),
    [
        ("layers", "direct"),
        pytest.param("matrix", "direct", marks=pytest.mark.exhaustive),
        *(
            pytest.param("layers", mode, marks=pytest.mark.exhaustive)
            for mode in ("tensorstore", "resident", "mixed", "muon", "offload", "mesh")
        ),
    ],
)
def test_only_the_engine_keeps_the_limit(model, mode, tmp_path):
    command = [sys.executable, "-c", MEASURE, sys.executable, "-c", SCRIPT, model, mode, tmp_path]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    peak = int(subprocess.check_output(command, env=environment))
    print(f"{model}, {mode}: {peak} MiB of {LIMIT_MIB}")
    assert (peak <= LIMIT_MIB) == (mode != "resident")
