"""Times torch.func with the series against stock torch and JAX; see docs/performance.md."""
