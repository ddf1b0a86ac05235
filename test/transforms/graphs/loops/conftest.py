import pytest

from torch_batchrules.transforms.graphs.loops import lowering


@pytest.fixture
def loops_in_python(monkeypatch):
    """The traced steps are not handed to Inductor, which takes seconds for each."""
    monkeypatch.setattr(lowering, "enabled", False)
