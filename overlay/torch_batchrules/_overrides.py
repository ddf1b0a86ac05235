"""The stock kernels that the overlay replaces, by dispatch key.

A replacement hides any later fix of upstream's, so each needs a test that fails on stock torch.
Every other kernel of ours only fills a gap, and gives way if the running torch has one.
"""

OVERRIDES: dict[str, tuple[str, ...]] = {
    "Autograd": (
        "_linalg_det",
        "_linalg_slogdet",
        "_linalg_solve_ex",
        "_pack_padded_sequence",
        "block_diag",
        "cholesky",
        "cholesky_inverse",
        "linalg_householder_product",
        "ormqr",
    ),
    "FuncTorchBatched": (
        "_linalg_solve_ex",
        "block_diag",
        "linalg_inv_ex",
        "linalg_lstsq",
        "linalg_lu_factor_ex",
        "lu_unpack",
    ),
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
