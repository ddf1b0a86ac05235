"""Makes Dynamo record the walk as one call, as it does `torch.autograd.grad`.

That call runs on fake tensors, and AOTAutograd traces it into the operators that it calls. This
module imports Dynamo, so it is imported only while Dynamo traces.
"""

import torch
from torch import Tensor

from . import walk


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def differentiate(
    outputs: list[Tensor], inputs: list[Tensor], with_gradients: bool
) -> list[Tensor]:
    return walk.differentiate(outputs, inputs, with_gradients)
