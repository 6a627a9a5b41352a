"""`jinfinity plan`: predicts what `jinfinity train` would do with the same keys, and how fast."""

import dataclasses

import jax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh

import jinfinity
from jinfinity.cli.settings import PlanSettings
from jinfinity.core.errors import Error
from jinfinity.core.sizes import format_size
from jinfinity.distributed.sharding import DATA
from jinfinity.planning.hardware import find_hardware
from jinfinity.training.model_init import read_architecture
from jinfinity.training.objective import loss_of, optimizer_of
from jinfinity.training.room import batch_shape


def run(settings: PlanSettings) -> int:
    _, _, abstract = read_architecture(settings)
    graphdef, shapes = nnx.split(abstract)
    machine = find_hardware(settings.hardware) if settings.hardware else None
    count = settings.devices or (machine.nodes * machine.devices if machine else jax.device_count())
    if not machine and count > jax.device_count():
        raise Error(f"devices={count} is more than this machine has. Set hardware too.")
    mesh = AbstractMesh((count,), (DATA,)) if machine else Mesh(jax.devices()[:count], (DATA,))
    settings = settings.on_devices(count)
    plan = jinfinity.plan(
        loss_of(graphdef),
        shapes,
        optimizer_of(settings),
        settings.engine,
        batch_shape(settings),
        mesh=mesh,
        hardware=dataclasses.asdict(machine) if machine else None,
    )
    parameters = sum(leaf.size for leaf in jax.tree.leaves(shapes))
    tokens = settings.batch_size * settings.seq_len
    print(f"{settings.model}: {parameters:,} parameters, {tokens:,} tokens a step\n\n{plan}")
    print(f"tokens a second: {tokens / plan.step_seconds:,.0f}")
    if settings.keep:
        # The oldest is removed only once a new one is complete.
        room = (settings.keep + 1) * plan.checkpoint_bytes
        print(
            f"room for checkpoints: {format_size(room)}, for keep={settings.keep} and the one "
            "that is being written"
        )
    return 0
