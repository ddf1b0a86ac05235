"""Is any operator worse than on stock torch? docs/maintainers/gate.md describes the checks."""
