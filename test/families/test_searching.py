"""isin, searchsorted, and the positions of nonzero elements."""

import torch

from helpers.inputs import integers
from helpers.oracles import normal
from helpers.table import in_groups, opinfos, table, values

test_table = table(
    opinfos("isin nonzero_static searchsorted"),
    values("argwhere", lambda x: torch.argwhere(x > x.median()), normal(3, 3)),
    values("argwhere of a scalar", torch.argwhere, normal()),
    values(
        "isin",
        lambda x, pool: torch.isin(x, pool, invert=True),
        integers(6, 2, 3),
        integers(6, 4),
        empty_too=True,
    ),
    values(
        "isin with NaN",
        lambda x, pool: torch.isin(x.log(), pool.log()),
        *[lambda: integers(5, 4)() - 2.0] * 2,
    ),
    values("isin scalars", lambda x: (torch.isin(x, 2.0), torch.isin(2, x)), integers(4, 3)),
    values("searchsorted", lambda x: torch.searchsorted(x.sort()[0], 1.5), integers(4, 5)),
    values("nonzero_static", lambda x: x.nonzero_static(size=4), integers(2, 2, 3)),
    in_groups("nonzero_static", lambda x: x.gt(2).nonzero_static(size=3)),
)
