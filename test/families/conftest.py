"""The fixture behind helpers.derivatives.with_and_without_shortcuts."""

import contextlib

import pytest

from helpers.oracles import OperatorLog


@pytest.fixture(params=["reading values", "not reading values"])
def reading_values_or_not(request):
    """Under a dispatch mode, as on a GPU, a formula cannot skip steps for the values it sees."""
    with OperatorLog() if request.param.startswith("not") else contextlib.nullcontext():
        yield
