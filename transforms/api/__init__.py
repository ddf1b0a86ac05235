"""Extends and speeds up the functions of torch.func themselves."""
