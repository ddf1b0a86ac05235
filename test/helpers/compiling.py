"""torch.compile with our back end, but without Inductor's slow generation of code."""

import torch

from torch_batchrules.transforms.graphs.inductor.backend import below_transforms


def without_inductor(module, inputs):
    """The default backend up to the generation of code, which takes most of its time."""
    return below_transforms(torch._dynamo.lookup_backend("aot_eager"))(module, inputs)


def compiled(f, backend=without_inductor, fullgraph=True, **options):
    torch._dynamo.reset()
    return torch.compile(f, backend=backend, fullgraph=fullgraph, **options)
