"""Views and their copies, splits, joins, roll and the triangles."""

import torch
from torch.nn.utils.rnn import pad_sequence

from helpers.inputs import integers, lengths
from helpers.oracles import normal
from helpers.table import gradients, opinfos, table, values

test_table = table(
    opinfos(
        "_chunk_cat column_stack diagflat permute_copy repeat_interleave roll squeeze_copy "
        "t_copy transpose_copy tril triu unbind_copy unfold unsqueeze_copy"
    ),
    values(
        "view dtype",
        lambda x: x.clone(memory_format=torch.contiguous_format).view(torch.int16),
        integers(9, 2, 3),
    ),
    values("roll of 0-D", lambda x: x.roll(1), normal()),
    gradients(
        "repeat_interleave",
        lambda x, n: x.repeat_interleave(n, output_size=5),
        normal(3),
        lengths(5, 3),
    ),
    gradients("repeat_interleave, equal sums", torch.repeat_interleave, normal(3), lengths(5, 3)),
    gradients(
        "pad_sequence", lambda *s: pad_sequence(s, padding_value=2), normal(3, 2), normal(1, 2)
    ),
    gradients(
        "pad_sequence, left",
        lambda *s: pad_sequence(s, True, 2, "left"),
        normal(1),
        normal(3),
    ),
    values("pad_sequence, empty steps", lambda *s: pad_sequence(s), normal(3, 0), normal(1, 0)),
    gradients("select_copy", lambda x: torch.select_copy(x, 1, -1), normal(3, 2)),
    gradients("split_copy", lambda x: torch.split_copy(x, 2), normal(3, 2)),
)
