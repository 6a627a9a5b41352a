import pytest

from jinfinity.runtime.performer import Performer


@pytest.fixture(autouse=True)
def _poison_freed_buffers(monkeypatch):
    monkeypatch.setattr(Performer, "poisons", True)
