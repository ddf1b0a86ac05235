"""The code behind the commands in tools/ and .ci/. It needs only Python 3.11 and git.

Imports run one way: ci -> building -> series -> common.
"""
