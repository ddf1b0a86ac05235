"""Importing this package adds the batch rules, derivatives and kernels to the running torch.

The import installs all of them, or raises ImportError and leaves torch as it was. On a torch that
was built with the patches it installs nothing, and exports that torch's own functions.
"""

from typing import TYPE_CHECKING

from ._loader import Registration, activate, public_functions_of_wheel

#: What the import did with each of the overlay's kernels. Empty on a patched torch.
registrations: tuple[Registration, ...] = activate()

if TYPE_CHECKING or registrations:
    from .transforms.api import public as _public
else:
    _public = public_functions_of_wheel()

ClippingDetails = _public.ClippingDetails
SparseMatrix = _public.SparseMatrix
clipped_grad = _public.clipped_grad
laplacian = _public.laplacian
laplacian_grad_and_value = _public.laplacian_grad_and_value
sparse_hessian = _public.sparse_hessian
sparse_jacobian = _public.sparse_jacobian

__all__ = ["registrations"]
__all__ += _public.__all__
