"""Importing this package adds the batch rules, derivatives and kernels to the running torch.

The import installs all of them, or raises ImportError and leaves torch as it was. On a torch that
was built with the patches it does nothing.
"""

from ._loader import Registration, activate

__all__ = ["Registration", "registrations"]

#: What the import did with each of the overlay's kernels. Empty on a patched torch.
registrations: tuple[Registration, ...] = activate()
