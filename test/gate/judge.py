"""Holds our outcomes against stock's."""

from dataclasses import dataclass

from . import eager
from .modes import BY_DIFFERENCES
from .probes import Grade, Probe

_SILENT = {Grade.RIGHT: "is right", Grade.VOID: "cannot tell"}


@dataclass(frozen=True)
class Fault:
    probe: Probe
    detail: str

    def __str__(self):
        return f"{self.probe}\n    {self.detail}"


def _is_relative(probe):
    """Whether a wrong answer counts only against a right one of stock's."""
    # Beside an infinity a result can be finite, and yet depend on it.
    at_infinity = probe.check in BY_DIFFERENCES and "inf in" in probe.variation
    return at_infinity or probe.is_extreme or probe.check.startswith("memory of")


def _worse(probe, ours, stock):
    if stock is None:
        is_excused = _is_relative(probe) or ours.refuses
        return ours.grade == Grade.CRASHES or (ours.grade > Grade.VOID and not is_excused)
    if ours.grade == Grade.CRASHES:
        return stock.grade != Grade.CRASHES
    if ours.evidence and stock.evidence:
        return ours.evidence > 2 * stock.evidence
    if stock.grade == Grade.RIGHT:
        return ours.grade > Grade.VOID
    return ours.grade == Grade.WRONG > stock.grade and not _is_relative(probe)


def _complaints(probe, ours, stock, exact):
    if probe.check == "eager" and ours.grade != Grade.CRASHES:
        comparable = stock and stock.grade != Grade.CRASHES
        return eager.differences(ours.evidence, stock.evidence, exact) if comparable else []
    if not _worse(probe, ours, stock):
        return []
    return [ours.detail + (f" (stock {stock.detail or _SILENT[stock.grade]})" if stock else "")]


def faults(probes, outcomes, stock, exact):
    """Stock is asked only where its answer matters. `stock` is None for an operator of our own."""
    asked = [
        (probe, outcome)
        for probe, outcome in zip(probes, outcomes, strict=True)
        if probe.check == "eager" or outcome.grade > Grade.VOID
    ]
    answers = stock.run([probe for probe, _ in asked]) if stock else [None] * len(asked)
    return [
        Fault(probe, complaint)
        for (probe, ours), theirs in zip(asked, answers, strict=True)
        for complaint in _complaints(probe, ours, theirs, exact)
    ]
