"""Whole jobs of four kinds of user, each beside what that user would otherwise pick.

Every contestant's process imports these modules, and importing the overlay cannot be undone. So
they import `torch_batchrules`, like JAX and the other rivals, only inside functions.
"""
