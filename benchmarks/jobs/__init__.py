"""Benchmarks of whole jobs, each beside the fastest other way to do it; see docs/performance.md.

Each module here, other than `timing`, has a table `CASES` of `timing.Case`. All are imported for
`--help`, so they import JAX, transformers and other rivals only inside functions.
"""
