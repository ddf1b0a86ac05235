"""The functions that `torch_batchrules` exports, on both builds."""

from ..graphs.sparsity.matrices import SparseMatrix
from .clipping.transform import ClippingDetails, clipped_grad
from .laplacians import laplacian, laplacian_grad_and_value
from .sparse_jacobians import sparse_hessian, sparse_jacobian

__all__ = [
    "ClippingDetails",
    "SparseMatrix",
    "clipped_grad",
    "laplacian",
    "laplacian_grad_and_value",
    "sparse_hessian",
    "sparse_jacobian",
]
