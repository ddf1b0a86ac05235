"""The code behind the commands in tools/. It needs only git and the standard library."""
