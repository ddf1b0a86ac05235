"""What a handler tells the user when it refuses a call, or must loop over the samples."""

import warnings

from . import internals


class RefusalError(RuntimeError):
    """An error that a handler must not catch in order to try a slower way to the same result."""


def report_loop(what: str, cause: BaseException | None = None) -> None:
    """Warns of a loop as vmap's fallback does, or raises if that fallback has been turned off."""
    if not internals.is_vmap_fallback_enabled():
        raise RuntimeError(f"{what}, but the vmap fallback is off") from cause
    warnings.warn(f"There is a performance drop because {what}.", stacklevel=3)
