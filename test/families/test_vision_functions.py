"""Upsampling, sampling grids and channel_shuffle."""

import torch.nn.functional as F

from helpers.oracles import normal
from helpers.table import gradients, opinfos, table, values

test_table = table(
    opinfos("grid_sample interpolate.nearest-exact"),
    values("channel_shuffle", lambda x: F.native_channel_shuffle(x, 2), normal(1, 4, 2, 2)),
    gradients("affine_grid", lambda t: F.affine_grid(t, (2, 1, 3, 4), False), normal(2, 2, 3)),
    gradients(
        "grid_sample",
        lambda x, g: F.grid_sample(x, g, align_corners=True),
        normal(2, 2, 3, 3),
        normal(2, 2, 4, 2),
    ),
)
