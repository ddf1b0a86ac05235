"""Extends the functions of torch.func themselves."""
