"""What the tests share. Nothing here is a test."""

import pytest

pytest.register_assert_rewrite("helpers.table")
