"""What a handler tells the user when it refuses a call, or must loop over the samples."""

import logging
import warnings

from torch import Tensor

from . import internals, logs


def refusal(message: str) -> RuntimeError:
    """Returns an error that a handler must not catch in order to try a slower way instead.

    It is a plain RuntimeError, as torch's own refusals are, and is marked by an attribute.
    """
    error = RuntimeError(message)
    vars(error)["is_refusal"] = True
    return error


def is_refusal(error: BaseException) -> bool:
    return "is_refusal" in vars(error)


def log_loop(message: str) -> None:
    """Python shows a warning once for each line, but the log has every loop."""
    logger = logs.about("loops")
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s: %s", logs.users_line(), message)


def raise_in_graph(condition: Tensor, message: str) -> None:
    """Makes the graph that is being traced raise when it runs, if a scalar condition holds."""
    if condition.is_cpu:
        internals.assert_async(~condition, message)
    else:
        # An assertion that fails on an accelerator cannot be caught, and this error can.
        internals.check_linalg_errors(condition.int(), message)


def report_loop(what: str, cause: BaseException | None = None) -> None:
    """Warns of a loop as vmap's fallback does, or raises if that fallback has been turned off."""
    if not internals.is_vmap_fallback_enabled():
        raise RuntimeError(f"{what}, but the vmap fallback is off") from cause
    log_loop(message := f"There is a performance drop because {what}.")
    warnings.warn(message, stacklevel=3)
