"""What a handler tells the user when it refuses a call, or must loop over the samples."""

import warnings

from . import internals


def refusal(message: str) -> RuntimeError:
    """Returns an error that a handler must not catch in order to try a slower way instead.

    It is a plain RuntimeError, as torch's own refusals are, and is marked by an attribute.
    """
    error = RuntimeError(message)
    vars(error)["is_refusal"] = True
    return error


def is_refusal(error: BaseException) -> bool:
    return "is_refusal" in vars(error)


def report_loop(what: str, cause: BaseException | None = None) -> None:
    """Warns of a loop as vmap's fallback does, or raises if that fallback has been turned off."""
    if not internals.is_vmap_fallback_enabled():
        raise RuntimeError(f"{what}, but the vmap fallback is off") from cause
    warnings.warn(f"There is a performance drop because {what}.", stacklevel=3)
