"""Hooks on Dynamo, which apply to every back end. See NOTE [ Why the compilers are hooked ]."""
