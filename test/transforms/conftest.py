import pytest
import torch


@pytest.fixture(autouse=True)
def in_double_and_leaving_no_level():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
    assert torch._C._functorch.peek_interpreter_stack() is None


@pytest.fixture
def loops():
    """The vmap fallback is on, and the test must be warned of a loop."""
    torch._C._functorch._set_vmap_fallback_enabled(True)
    try:
        with pytest.warns(UserWarning, match="performance drop"):
            yield
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(False)
