"""The stack of transforms and their tensor wrappers, on which all other packages build."""
