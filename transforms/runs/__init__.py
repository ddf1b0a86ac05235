"""Runs a vmap's function on groups of samples, where the samples disagree on a value."""
