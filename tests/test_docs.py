import re
from pathlib import Path


def test_the_manuals_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    manual = (Path(__file__).parents[1] / "docs" / "engine.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    names = {}
    exec(example, names)
    assert names["predictions"].shape == (16, 8)
    assert names["engine"].stats().nvme.written_bytes > 0
    assert "optimizer state" in capsys.readouterr().out


def test_the_offload_example_runs():
    page = (Path(__file__).parents[1] / "docs" / "offload.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(example, names)
    assert names["state"].opt_state.version == 2


def test_the_checkpoint_example_runs():
    page = (Path(__file__).parents[1] / "docs" / "checkpoints.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(example, names)
    assert names["engine"].step_count == 6
