"""Lets torch.export take a module that calls the transforms."""
