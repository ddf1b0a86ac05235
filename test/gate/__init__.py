"""Is any operator worse than on stock torch? docs/gate.md describes the checks."""
