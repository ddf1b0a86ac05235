"""The namespace in which a hooked function of torch finds its hook.

`_in_place.py` fills it, and makes it a global of that function's module. It is an importable module
so that Dynamo can guard on it and cloudpickle can send it by name.
"""
