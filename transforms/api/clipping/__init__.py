"""clipped_grad: the sum of per-sample gradients, each clipped to a bound."""
