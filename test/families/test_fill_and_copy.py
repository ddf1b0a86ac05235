"""Fills, copies and conversions."""

from helpers.inputs import updated
from helpers.oracles import normal
from helpers.table import in_place, opinfos, table, values

test_table = table(
    opinfos("chalf fill"),
    values("fill_diagonal_", updated("fill_diagonal_", 2), normal(3, 3, 3)),
    values("fill_diagonal_ wrapped", updated("fill_diagonal_", 2, wrap=True), normal(8, 3)),
    in_place("fill_diagonal_", lambda x, i: x.fill_diagonal_(1, wrap=True)),
)
