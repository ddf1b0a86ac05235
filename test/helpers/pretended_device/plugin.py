"""The pytest plugin behind --pretend-device, which makes the pretended device torch's default."""

from helpers import pretended_device
from helpers.default_device import Skips, use_as_default

_ONLY_ON_THE_CPU = {
    "the device has no sparse tensors": [
        r"test_sparse.py::.*",
        r"test_a_sparse_tensor_that_depends_on_the_inputs_is_refused",
        r"test_vmap_returns_a_batch_with_one_pattern",
    ],
    "a default device turns off the fast path of TransformerEncoder": [
        r"test_what_a_padded_position_holds_reaches_no_other",
        r"test_transformer_layers.py::test_(a_|an_)?(compiled|exported)_.*",
        r"test_parts_of_a_layer_that_the_fast_path_does_not_call\[.*-dropout\]",
    ],
    "another thread, and a checkpoint that Dynamo traces, have no default device": [
        r"test_no_number_comes_twice_in_any_thread\[\w+-None\]",
        r"test_equal_loops_draw_apart_and_a_checkpoint_repeats_them",
    ],
    "a trace with symbolic shapes does not use the fused dropout, and so draws another mask": [
        r"test_dropout_draws_what_eager_vmap_draws\[dropout-False-different\]",
    ],
    "a Laplacian finds sparsity in the values of indices only on the CPU": [
        r"test_the_slots_of_a_layer\[(indexed pairs|pdist|messages)\]",
    ],
    "Dynamo cannot trace jacfwd's unflatten under a default device": [
        r"test_subclasses.py::test_under_the_compiler\[jacfwd\]",
    ],
    "its backward makes a tensor, and a backward pass has no default device": [
        r"test_a_change_is_followed\[list\]",
        r"test_a_custom_backward\[ThroughList\]",
        r"test_a_backward_that_hides_only_a_part\[<lambda>1\]",
    ],
    "in inference mode the device cannot view an ordinary tensor, with or without a transform": [
        r"clipping/test_options.py::test_with_gradients_switched_off\[inference_mode\]",
    ],
    "its Function asks for the CPU's autocast": [r"test_custom_fwd_casts_under_autocast"],
    "one_hot checks its classes only on the CPU": [r"test_branches.py::test_bad_indices_raise"],
    "it wants the accuracy of float64, in which only the CPU and CUDA recompute a sum": [
        r"test_other_sums_of_squares\[<lambda>[14]\]",
    ],
}

_LACKING = {
    "The pretended device has only dense tensors": "the device has no sparse tensors",
    "Expected storage != nullptr": "a sparse Jacobian needs sparse tensors, and lazy copies",
    "Inductor cannot compile a loop": "Inductor generates no code for the device",
    "implement `getNewGenerator`": "the device has only its default generator",
    "No backend type associated with device": "torch.distributed has no back end for the device",
    "device type tensor to numpy": "NumPy cannot share a device's memory",
    "Unknown device type pretend for Dlpack": "DLPack knows its devices by name",
    "FlexAttention is only supported on": "flex_attention knows its devices by name",
    "InductorError: ": "Inductor generates no code for the device",
    "to trace the call `super().unflatten()`": "Dynamo cannot trace this under a default device",
}


def pytest_configure(config):
    use_as_default(config, pretended_device.install(), Skips(_ONLY_ON_THE_CPU, _LACKING))
    config.option.device = pretended_device.NAME
