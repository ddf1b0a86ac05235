"""Where to find the unpatched torch that the tests compare with."""

import os
import sys

import torch

IS_WHEEL = "batchrules" in torch.__version__


def stock_python():
    """This Python, which is stock until it imports the overlay; for a wheel, its stock pin's."""
    if not IS_WHEEL:
        return sys.executable
    python = os.environ.get("BATCHRULES_STOCK_PYTHON")
    assert python, (
        "use tools/test.sh --wheel, or set BATCHRULES_STOCK_PYTHON to the stock pin's Python"
    )
    return python
