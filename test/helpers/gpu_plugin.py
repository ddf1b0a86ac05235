"""The pytest plugin behind --all-on-gpu, which makes CUDA torch's default device."""

import pytest
import torch

from helpers.default_device import Skips, use_as_default

_ONLY_ON_THE_CPU = {
    "it counts the calls of the CPU's kernels": [
        r"test_transforms_use_the_kernels_and_eager_does_not\[.*\]",
        r"test_small_matrices.py::test_the_operators_check_their_arguments",
        r"test_only_the_singular_matrix_of_a_batch_needs_an_svd",
        r"test_single_precision_columns_of_very_different_scales",
    ],
    "it asks for the CPU's autocast, or for mixes of types that only the CPU's kernels take": [
        r"test_mixed_precision_(under_nested_transforms|with_any_subset_mapped)\[.*\]",
        r"test_autocast_still_solves_in_float32",
    ],
    "CUDA has no histogram, and no histc in half precision": [
        r"test_histograms.py::test_table\[histogram.*\]",
        r"test_histograms.py::test_(a_constant_sample|values_on_the_edges)\[.*\]",
    ],
    "where an index repeats, CUDA's threads race in eager too": [
        r"test_table\[(scatter|max_unpool.d)-opinfo-\w+\]",
    ],
    "eager's fused dropout draws another mask than the one that vmap shares": [
        r"test_same_gives_every_sample_eagers_mask\[\w+\]",
    ],
    "CUDA's weight_norm rounds a double to about 1e-7": [r"\[weight_norm.*\]"],
    "CUDA's det of one matrix with a NaN can be 0": [r"test_neighbours_do_not_matter\[nan-.*\]"],
    "in eager, CUDA's embedding_bag does not leave out the padding's weight": [
        r"test_padding_has_no_part_in_a_gradient\[.*\]",
    ],
    "its driver of lstsq is only on the CPU": [r"lstsq (vector|matrix|vectors)\]"],
}

_LACKING = {
    "`driver` other than `gels` is not supported on CUDA": "its driver of lstsq is only on the CPU",
    '_cuda" not implemented for': "CUDA's kernel does not take this type",
    "device type tensor to numpy": "NumPy cannot share a device's memory",
    "while checking arguments for cudnn_batch_norm": "eager refuses these strides",
    "has_fw_view() INTERNAL ASSERT": "stock's complex SVD takes no nested forward mode on CUDA",
    "to call a super() attribute": "Dynamo cannot trace unflatten under a default device",
}


def pytest_configure(config):
    use_as_default(config, "cuda", Skips(_ONLY_ON_THE_CPU, _LACKING))


@pytest.fixture(autouse=True)
def with_an_exact_oracle(request):
    """cuDNN's recurrent layers have no second derivative, which the oracles need."""
    with torch.backends.cudnn.flags(enabled=request.path.parent.name != "rnn", allow_tf32=False):
        yield
