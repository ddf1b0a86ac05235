"""The pytest plugin behind --pretend-device, which makes the pretended device torch's default."""

import re

import pytest
import torch

from helpers import pretended_device

#: The tests that cannot apply to this device. Each reason has patterns for the ends of their ids.
_ONLY_ON_THE_CPU = {
    "an accelerator takes these samples at once, as its groups are 64 times as large": [
        r"test_table\[(ctc|multi_margin|segment_reduce)-shared\]",
        r"test_table\[(causal attention|attention|attention under a shared mask)-shared\]",
        r"test_table\[(masked_fill_|addmm_|renorm_)-in place\]",
    ],
    "it asserts which of the CPU's kernels runs": [
        r"test_attention.py::test_first_order_runs_each_fused_kernel_once",
        r"test_the_route_follows_the_shape\[(few channels|few places|pointwise)\]",
    ],
    "a rule that has raised tries the samples one by one only on the CPU": [
        r"test_what_a_rule_cannot_take_loops_with_a_warning",
    ],
    "it mixes NumPy's memory with the device's": [
        r"test_what_is_no_tensor_argument\[with_borrowed_memory-\w+\]",
        r"test_a_body_that_cannot_be_mapped_loops\[.*\]",
        r"test_a_backward_that_detaches_still_gives_a_tangent",
    ],
    "the device has no sparse tensors": [r"test_sparse.py::.*"],
    "a default device turns off the fast path of TransformerEncoder": [
        r"test_what_a_padded_position_holds_reaches_no_other",
    ],
    "Dynamo cannot trace jacfwd's unflatten under a default device": [
        r"test_subclasses.py::test_under_the_compiler\[jacfwd\]",
    ],
    "only on the CPU does the rule refuse the mixes of types that the CPU's kernels refuse": [
        r"test_parameters_of_two_types_are_refused_as_in_eager\[\w+\]",
    ],
    "its backward makes a tensor, and a backward pass has no default device": [
        r"test_a_change_is_followed\[list\]",
    ],
    "its Function asks for the CPU's autocast": [r"test_custom_fwd_casts_under_autocast"],
    "one_hot checks its classes only on the CPU": [r"test_branches.py::test_bad_indices_raise"],
    "it wants the accuracy of float64, in which only the CPU and CUDA recompute a sum": [
        r"test_other_sums_of_squares\[<lambda>[14]\]",
    ],
    "off the CPU, eager's own kernel refuses samples with these strides": [
        r"test_table\[channel_shuffle-values-vmap vmap\]",
    ],
}

#: The messages with which torch or the device refuses what this device lacks, and the reason.
_LACKING = {
    "The pretended device has only dense tensors": "the device has no sparse tensors",
    "device type tensor to numpy": "NumPy cannot share a device's memory",
    "Unknown device type pretend for Dlpack": "DLPack knows its devices by name",
    "FlexAttention is only supported on": "flex_attention knows its devices by name",
    "InductorError: ": "Inductor generates no code for the device",
    "to trace the call `super().unflatten()`": "Dynamo cannot trace this under a default device",
}


def pytest_configure(config):
    # This runs before the tests are imported, so their constants are on the device too.
    torch.set_default_device(pretended_device.install())
    config.option.device = pretended_device.NAME


def pytest_collection_modifyitems(items):
    for item in items:
        for reason, patterns in _ONLY_ON_THE_CPU.items():
            if any(re.search(f"{pattern}$", item.nodeid) for pattern in patterns):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        for message, reason in _LACKING.items():
            if message in f"{type(error).__name__}: {error}":
                pytest.skip(reason)
        raise
