"""Times torch-batchrules beside its rivals; see docs/maintainers/benchmarks.md."""
