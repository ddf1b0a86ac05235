"""Runs tests that were written for the CPU with an accelerator as torch's default device."""

import re

import pytest
import torch

_ON_NO_ACCELERATOR = {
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
        r"test_the_users_backward_is_the_derivative\[OwnVmap-.*jvp.*\]",
        r"test_numpy_gets_each_sample",
        r"test_a_body_that_cannot_be_mapped_loops\[.*\]",
        r"test_a_backward_that_detaches_still_gives_a_tangent",
    ],
    "only on the CPU does the rule refuse the mixes of types that the CPU's kernels refuse": [
        r"test_parameters_of_two_types_are_refused_as_in_eager\[\w+\]",
    ],
    "off the CPU, eager's own kernel refuses samples with these strides": [
        r"test_table\[channel_shuffle-values-vmap vmap\]",
    ],
}


class Skips:
    """A pytest plugin that skips the tests which cannot apply to a device.

    `by_id` has, for each reason, patterns for the ends of the tests' ids. `by_message` has the
    reason for each message with which torch refuses what the device lacks.
    """

    def __init__(self, by_id, by_message):
        self.by_id, self.by_message = _ON_NO_ACCELERATOR | by_id, by_message

    def pytest_collection_modifyitems(self, items):
        for item in items:
            for reason, patterns in self.by_id.items():
                if any(re.search(f"{pattern}$", item.nodeid) for pattern in patterns):
                    item.add_marker(pytest.mark.skip(reason=reason))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        except Exception as error:
            for message, reason in self.by_message.items():
                if message in f"{type(error).__name__}: {error}":
                    pytest.skip(reason)
            raise


def use_as_default(config, device, skips):
    # This runs before the tests are imported, so their constants are on the device too.
    torch.set_default_device(device)
    config.pluginmanager.register(skips)
