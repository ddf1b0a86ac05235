"""Functions, hooks, checkpoints and autograd calls inside a transform."""
