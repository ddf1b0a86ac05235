import contextlib
import importlib
import os
import sys
import warnings
from pathlib import Path

import pytest
import torch


def _use_the_wheels_modules():
    folder = Path(__file__).parents[1] / "transforms"
    for file in sorted(folder.glob("*/**/*.py")):
        name = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
        module = importlib.import_module(f"torch._functorch.{name}")
        sys.modules[f"torch_batchrules.transforms.{name}"] = module


# BATCHRULES_TEST_STOCK=1 leaves the overlay off, to see which tests fail without it.
if not os.environ.get("BATCHRULES_TEST_STOCK"):
    import torch_batchrules

    # Tests import our modules by the overlay's names. A patched torch runs its own copies.
    if not torch_batchrules.registrations:
        _use_the_wheels_modules()

# tools/check_gpu.sh runs no property test, and does not ask for hypothesis.
with contextlib.suppress(ImportError):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")
torch._C._functorch._set_vmap_fallback_enabled(False)
torch._C._debug_only_display_vmap_fallback_warnings(True)


def pytest_addoption(parser):
    parser.addoption("--whole-gate", action="store_true", help="all of test/gate, not its slice")
    parser.addoption("--libraries", action="store_true", help="test/libraries, and no others")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.addoption("--device", default=default, help="where test/devices runs: cuda or cpu")
    parser.addoption(
        "--pretend-device", action="store_true", help="make all tensors on a pretended accelerator"
    )
    parser.addoption("--all-on-gpu", action="store_true", help="make all tensors on the GPU")


def pytest_configure(config):
    if config.getoption("all_on_gpu"):
        config.pluginmanager.import_plugin("helpers.gpu_plugin")
    if config.getoption("pretend_device"):
        config.pluginmanager.import_plugin("helpers.pretended_device.plugin")


def pytest_ignore_collect(collection_path, config):
    """Some of the libraries change torch's functions when they are imported."""
    is_of_libraries = collection_path.parent.name == "libraries"
    if collection_path.match("test_*.py") and is_of_libraries != config.getoption("libraries"):
        return True


@pytest.fixture
def device(pytestconfig):
    return pytestconfig.getoption("device")


@pytest.fixture(autouse=True)
def seeded_and_without_loops():
    torch.manual_seed(0)
    with warnings.catch_warnings():
        # The vmap behind is_grads_batched cannot be told not to loop, but it warns.
        warnings.filterwarnings("error", message="There is a performance drop")
        warnings.filterwarnings("ignore", message="LSTM with projections is not supported")
        yield


def _modes():
    try:
        torch._C._exit_dual_level(level=torch._C._enter_dual_level())
        has_dual_level = False
    except RuntimeError:
        has_dual_level = True
    return {
        "transforms": torch._C._functorch.get_dynamic_layer_stack_depth(),
        "dual level": has_dual_level,
        "dual level in Python": torch.autograd.forward_ad._current_level,
        "jvps in Python": torch._functorch.eager_transforms.JVP_NESTING,
        "hooks for saved tensors": torch._C._autograd._saved_tensors_hooks_is_enabled(),
        "forward mode": torch._C._is_fwd_grad_enabled(),
        "grad mode": torch.is_grad_enabled(),
    }


@pytest.fixture(autouse=True)
def leaves_the_modes_as_they_were():
    """Names the test that leaks a mode, which would else show only in the tests after it."""
    before = _modes()
    yield
    assert _modes() == before
