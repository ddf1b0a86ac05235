"""DistributedDataParallel, called inside a transform over several steps."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.func import grad, jvp, vmap

from helpers.oracles import assert_close

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


TRANSFORMS = {
    "jvp": lambda net, x: sum(jvp(net, (x,), (x.cos(),))),
    "vmap": lambda net, x: vmap(net)(x[:, None]),
    "grad": lambda net, x: grad(lambda x: net(x).square().sum())(x) + net(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.usefixtures("one_rank")
def test_the_weights_get_the_plain_models_gradients(name):
    if name == "grad" and torch.__version__ < "2.13":
        pytest.skip("there DDP's second forward pass spoils the first one's buffers, as on stock")
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3)).eval()
    replica = nn.parallel.DistributedDataParallel(copy.deepcopy(net))
    for x in torch.randn(3, 5, 3):
        for model in net, replica:
            TRANSFORMS[name](model, x).square().sum().backward()
        assert_close(*([p.grad for p in model.parameters()] for model in (replica, net)))
