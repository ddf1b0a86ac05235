"""On two gloo ranks, clipped_grad gives what one process does."""

import copy
import datetime
import os
import sys

import pytest
import torch
from torch import distributed, nn
from torch.func import functional_call

from helpers.clipping import clipped_by_loop, weights_of
from helpers.compiling import compiled
from helpers.oracles import assert_close
from torch_batchrules import clipped_grad


class Model(nn.Module):
    """Its table is tied, an odd size does not shard evenly, and its samples branch."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(31, 16), nn.Linear(16, 31)
        self.block = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16))
        self.head.weight = self.table.weight
        self.block[0].bias.requires_grad_(False)
        self.register_buffer("shift", torch.randn(16))

    def forward(self, tokens, scale):
        hidden = (self.table(tokens) + self.shift) * scale
        return self.head(self.block(hidden) if tokens[0] % 2 else hidden).sin().sum()


def loss_of(model):
    return lambda weights, *sample: functional_call(model, weights, sample)


def sharded(model, shape=(2,)):
    from torch.distributed.fsdp import fully_shard

    names = ("copies", "shards")[-len(shape) :]
    mesh = distributed.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)
    fully_shard(model.block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check(rank, wrap, splits=(3, 0, 7), mode=lambda f: f, **options):
    torch.manual_seed(0)
    plain, batch = Model().double(), (torch.randint(31, (7, 3)), torch.ones(7).double())
    batch[1][5] = torch.nan
    want = clipped_by_loop(loss_of(plain), 50.0, weights_of(plain), *batch)[0]
    model = wrap(copy.deepcopy(plain))
    # An ordinary step comes first, after which DDP rebuilds its buckets.
    model(torch.ones(3).long(), 1.0).backward()
    step = mode(clipped_grad(loss_of(model), 50.0, return_details=True, **options))
    for split in splits:
        if split == 7:
            # After a validation pass, the root of FSDP holds gathered parameters.
            with torch.no_grad():
                model(torch.ones(3).long(), 1.0)
        own = [x[split:] if rank else x[:split] for x in batch]
        weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        total, details = step(weights, *own)
        assert details.not_finite == 1
        assert len(details.norms) == len(own[0])
        for (name, got), whole in zip(total.items(), want.values(), strict=True):
            weights[name].grad = got
            assert_close(got.full_tensor() if hasattr(got, "placements") else got, whole)
    model(torch.ones(3).long(), 1.0).backward()


def check_a_rank_that_skips_the_model(rank, wrap):
    torch.manual_seed(0)
    plain, tokens = Model().double(), torch.randint(31, (4, 3))
    want = clipped_by_loop(lambda w, t: loss_of(plain)(w, t, 1.0), 50.0, weights_of(plain), tokens)[
        0
    ]
    model = wrap(copy.deepcopy(plain))

    def loss(weights, tokens, is_labelled):
        return loss_of(model)(weights, tokens, 1.0) if is_labelled else torch.zeros(())

    total = clipped_grad(loss, 50.0)(weights_of(model), tokens, torch.full((4,), rank == 0))
    assert_close(
        [g.full_tensor() if hasattr(g, "placements") else g for g in total.values()],
        [*want.values()],
    )


def check_a_sharded_model_that_is_called_directly():
    frozen = sharded(Model())
    with pytest.raises(RuntimeError, match="through functional_call"):
        clipped_grad(lambda w, t: frozen(t, 1.0) * w, 1.0)(torch.ones(()), torch.ones(2, 3).long())


def main(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    patience = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{store}", patience, 2, rank)
    check(rank, nn.parallel.DistributedDataParallel)
    check(rank, nn.parallel.DistributedDataParallel, chunk_size=2)
    check(rank, nn.parallel.DistributedDataParallel, [3], lambda f: compiled(f, fullgraph=False))
    check(rank, lambda model: model, process_group=distributed.group.WORLD)
    check(rank, sharded)
    check(rank, sharded, [3], lambda f: compiled(f, fullgraph=False))
    check(rank, lambda model: sharded(model, (2, 1)), chunk_size=2)
    check_a_rank_that_skips_the_model(rank, nn.parallel.DistributedDataParallel)
    check_a_rank_that_skips_the_model(rank, sharded)
    check_a_sharded_model_that_is_called_directly()
    distributed.destroy_process_group()


@pytest.mark.skipif(not distributed.is_available(), reason="this torch has no torch.distributed")
def test_ddp_and_fsdp2_with_unequal_and_empty_batches(tmp_path):
    torch.multiprocessing.spawn(main, (tmp_path / "store",), 2)
