"""Importing this package adds the batch rules, derivatives and kernels to the running torch.

The import installs all of them, or raises ImportError and leaves torch as it was. On a torch that
was built with the patches it does nothing.
"""

from ._loader import Registration, activate
from .transforms.api.clipping.transform import ClippingDetails, clipped_grad
from .transforms.api.laplacians import laplacian, laplacian_grad_and_value
from .transforms.api.sparse_jacobians import sparse_hessian, sparse_jacobian
from .transforms.graphs.sparsity.matrices import SparseMatrix

__all__ = [
    "ClippingDetails",
    "Registration",
    "SparseMatrix",
    "clipped_grad",
    "laplacian",
    "laplacian_grad_and_value",
    "registrations",
    "sparse_hessian",
    "sparse_jacobian",
]

#: What the import did with each of the overlay's kernels. Empty on a patched torch.
registrations: tuple[Registration, ...] = activate()
