"""What the commands set before JAX starts, on a mock of a machine with a GPU."""

import os
import sys

import jax
import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from jinfinity.cli.environment import drop_default_cache, prepare
from jinfinity.cli.main import main

SETTINGS = {
    "jax_platforms": None,
    "jax_compilation_cache_dir": None,
    "jax_enable_compilation_cache": True,
    "jax_persistent_cache_min_compile_time_secs": 1.0,
}


@pytest.fixture(autouse=True)
def _machine(tmp_path, monkeypatch):
    """Yields with a driver's device file, a plugin's package and an empty home."""
    jax.devices()
    (tmp_path / "nvidiactl").touch()
    (tmp_path / "jax_plugins").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("jinfinity.cli.environment._DEVICE_FILES", tmp_path)
    monkeypatch.setattr("jinfinity.cli.environment._CPU_INFO", tmp_path / "cpuinfo", raising=False)
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "home")})
    before = {name: getattr(jax.config, name) for name in SETTINGS}
    for name, value in SETTINGS.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.mark.parametrize(
    "name", [None, "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"]
)
def test_jax_reads_the_users_fraction_or_else_ours(name):
    os.environ.update({name: "0.5"} if name else {})
    prepare("plan")
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == (0.5 if name else 0.92)


@pytest.mark.parametrize(
    ("given", "used"),
    [(None, None), ("cpu", "cpu"), ("cuda", "cuda,cpu"), ("tpu,cpu", "tpu,cpu")],
)
def test_the_cpu_backend_is_added_last(given, used, capsys):
    jax.config.update("jax_platforms", given)
    prepare("train")
    assert jax.config.jax_platforms == used
    assert not capsys.readouterr().err


def test_falling_back_to_the_cpu_is_not_silent(tmp_path, capsys):
    (tmp_path / "nvidiactl").unlink()
    jax.config.update("jax_platforms", "cuda")
    prepare("train")
    assert "no NVIDIA GPU is visible" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "platform", "seconds"),
    [("avx2", "cpu", 0), ("avx2", None, 0), ("avx512f", None, 1), ("avx512f", "cpu", None)],
)
def test_all_is_cached_unless_xla_would_log_false_errors(flags, platform, seconds, tmp_path):
    (tmp_path / "cpuinfo").write_text(f"flags : sse {flags}")
    jax.config.update("jax_platforms", platform)
    prepare("plan")
    least = jax.config.jax_persistent_cache_min_compile_time_secs
    assert (jax.config.jax_compilation_cache_dir and least) == seconds


def test_the_cache_keeps_the_files_that_were_used_last(tmp_path, monkeypatch):
    monkeypatch.setattr("jinfinity.cli.environment._CACHE_BYTES", 25, raising=False)
    folder = tmp_path / "home/.cache/jinfinity/xla"
    (folder / "tuning").mkdir(parents=True)
    times = {"read": (9, 1), "old": (2, 2), "tuning/old": (3, 3), "written": (4, 8)}
    for name, read_and_written in times.items():
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, read_and_written)
    (folder / "cut short").touch()
    prepare("train")
    assert {path.name for path in folder.rglob("*")} == {"read", "written", "tuning"}


def test_a_plan_for_an_absent_gpu_has_no_cache(monkeypatch):
    monkeypatch.setattr("jinfinity.planning.gpu_compiler.cuda_version", lambda: "13.0.0")
    monkeypatch.setattr("jinfinity.cli.plan.read_architecture", lambda _: sys.exit())
    with pytest.raises(SystemExit):
        main(["plan", "hardware=a3-highgpu-1g"])
    assert jax.config.jax_compilation_cache_dir is None


@pytest.mark.quick
def test_one_process_on_an_accelerator_gets_a_cache(tmp_path):
    prepare("train")
    assert jax.config.jax_compilation_cache_dir == str(tmp_path / "home/.cache/jinfinity/xla")
    drop_default_cache()
    assert jax.config.jax_compilation_cache_dir is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("jax_enable_compilation_cache", False),
        ("jax_compilation_cache_dir", "theirs"),
    ],
)
def test_the_users_choice_of_cache_stays(name, value, tmp_path):
    jax.config.update(name, value)
    chosen = jax.config.jax_compilation_cache_dir
    prepare("train")
    drop_default_cache()
    assert jax.config.jax_compilation_cache_dir == chosen
    assert not (tmp_path / "home").exists()


def test_a_home_that_cannot_be_written_costs_only_the_cache(tmp_path, capsys):
    (tmp_path / "home").touch()
    prepare("generate")
    assert jax.config.jax_compilation_cache_dir is None
    assert "Set JAX_COMPILATION_CACHE_DIR" in capsys.readouterr().err
