"""Holds our outcomes against stock's."""

from dataclasses import dataclass

from . import eager
from .modes import BY_DIFFERENCES
from .probes import Grade, Probe


@dataclass(frozen=True)
class Fault:
    probe: Probe
    detail: str

    def __str__(self):
        return f"{self.probe}\n    {self.detail}"


def _is_relative(probe):
    """No build is held to these, except by another that does better."""
    # Beside an infinity a result can be finite, and yet depend on it.
    at_infinity = probe.check in BY_DIFFERENCES and "inf in" in probe.variation
    return at_infinity or "precision" in probe.check or probe.check.startswith("memory of")


def worse(probe, ours, stock, exact):
    """How we are worse, or None. `stock` is None for an operator of our own."""
    if ours.grade == Grade.CRASHES:
        return None if stock and stock.grade == Grade.CRASHES else ours.detail
    if probe.check == "eager":
        comparable = stock and stock.grade != Grade.CRASHES
        return eager.difference(ours.evidence, stock.evidence, exact) if comparable else None
    if ours.grade <= Grade.VOID:
        return None
    if stock is None:
        return None if _is_relative(probe) or ours.refuses else ours.detail
    if ours.evidence and stock.evidence:
        return ours.detail if ours.evidence > 2 * stock.evidence else None
    if stock.grade == Grade.RIGHT:
        return f"{ours.detail} (stock is right)"
    if ours.grade == Grade.WRONG and stock.grade < Grade.WRONG and not _is_relative(probe):
        return f"{ours.detail} (stock {stock.detail or 'cannot tell'})"
    return None


def faults(probes, outcomes, stock, exact):
    """Stock is asked only where its answer matters. `stock` is None for an operator of our own."""
    asked = [
        (probe, outcome)
        for probe, outcome in zip(probes, outcomes, strict=True)
        if probe.check == "eager" or outcome.grade > Grade.VOID
    ]
    theirs = stock.run([probe for probe, _ in asked]) if stock else [None] * len(asked)
    found = (Fault(p, worse(p, o, s, exact)) for (p, o), s in zip(asked, theirs, strict=True))
    return [fault for fault in found if fault.detail]
