"""The stock kernels that the overlay replaces, by dispatch key.

A replacement hides any later fix of upstream's, so each needs a test that fails on stock torch.
Every other kernel of ours only fills a gap, and gives way if the running torch has one.
"""

OVERRIDES: dict[str, tuple[str, ...]] = {
    "Autograd": ("_pack_padded_sequence",),
    "CompositeImplicitAutograd": (
        "gru.data",
        "gru.input",
        "gru_cell",
        "lstm.data",
        "lstm.input",
        "lstm_cell",
        "rnn_relu.data",
        "rnn_relu.input",
        "rnn_tanh.data",
        "rnn_tanh.input",
    ),
}
