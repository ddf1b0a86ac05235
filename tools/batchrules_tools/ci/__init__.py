"""CI: lint, the tests, the benchmarks and the nightly run."""
