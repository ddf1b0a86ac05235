"""Libraries that build on torch.func, or that replace it."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap

from helpers.oracles import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_per_sample_gradients_agree_with_opacus(kind):
    opacus = pytest.importorskip("opacus")
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    layer = getattr(nn, kind)(3, 4, **options)
    twin = getattr(pytest.importorskip("opacus.layers"), f"DP{kind}")(3, 4, **options)
    twin.load_state_dict(layer.state_dict())
    x = torch.randn(5, 6, 3)
    opacus.GradSampleModule(twin, loss_reduction="sum")(x)[0].sin().sum().backward()

    params = dict(layer.named_parameters())
    got = vmap(grad(lambda p, s: functional_call(layer, p, s)[0].sin().sum()), (None, 0))(params, x)
    want = {name: getattr(twin, name).grad_sample for name in params}
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 8, batch_first=True), nn.Linear(8, 1)

    def forward(self, observations):
        return self.head(self.lstm(observations)[0])


def test_torchrl_estimates_advantages_with_a_stock_lstm_critic():
    """GAE evaluates the critic on this and the next observations in one vmap."""
    value = pytest.importorskip("torchrl.objectives.value")
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule

    critic = Critic().double()
    now, following = torch.randn(2, 4, 7, 3).double()
    reward, done = torch.randn(4, 7, 1).double(), torch.zeros(4, 7, 1, dtype=torch.bool)
    after = {"observation": following, "reward": reward, "done": done, "terminated": done}
    rollout = TensorDict({"observation": now, "next": after}, [4, 7])
    network = TensorDictModule(critic, ["observation"], ["state_value"])
    value.GAE(gamma=0.5, lmbda=0.25, value_network=network, average_gae=False)(rollout)

    want = (reward + 0.5 * critic(following) - critic(now)).detach()
    for t in reversed(range(6)):
        want[:, t] += 0.125 * want[:, t + 1]
    assert_close(rollout["advantage"], want)
