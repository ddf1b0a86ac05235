"""Importing this package adds the batch rules, derivatives and kernels to the running torch.

On a torch that was built with the patches it does nothing.
"""

from ._loader import Registration, activate

__all__ = ["Registration", "registrations"]

#: What the import did with each of the overlay's kernels. Empty on a patched torch.
registrations: tuple[Registration, ...] = activate()
