import pytest
import torch

from torch_batchrules.transforms.graphs.loops import lowering


@pytest.fixture(autouse=True)
def on_a_release_that_compiles_loops():
    if torch.__version__ < "2.13":
        pytest.skip("loops under a compiled transform are refused there")


@pytest.fixture
def loops_in_python(monkeypatch):
    """The traced steps are not handed to Inductor, which takes seconds for each."""
    monkeypatch.setattr(lowering, "enabled", False)
