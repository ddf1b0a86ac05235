"""tensordict replaces functions of torch.func, so that vmap takes and returns a TensorDict."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.func import grad, vmap
from torchrl.objectives.value import GAE

from helpers.oracles import assert_close, loop, plain_grad


def observations():
    entries = {"x": torch.randn(4, 2, 3), "inner": {"y": torch.randn(4, 2)}}
    return TensorDict(entries, [4, 2]).double()


def product(td):
    return TensorDict({"z": td["x"].sum(-1) * td["inner", "y"].cumsum(0)}, td.batch_size)


def product_in_new_tensor(td):
    """Stock torch cannot write a mapped value into a tensor that the function made."""
    z = torch.zeros(td.batch_size, dtype=torch.float64)
    z[0] = product(td)["z"].sum()
    return TensorDict({"z": z}, td.batch_size)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("f", [product, product_in_new_tensor])
def test_a_tensordict_as_argument_and_result(f, dim):
    td = observations()
    got = vmap(f, dim)(td)
    want = torch.stack([f(part) for part in td.unbind(dim)])
    assert type(got) is TensorDict and got.batch_size == want.batch_size
    assert_close(got["z"], want["z"])


def test_per_sample_gradients_over_a_tensordict():
    def loss(w, td):
        return ((td["x"] @ w).sin() * td["inner", "y"]).sum()

    td, w = observations(), torch.randn(3).double()
    want = torch.stack([plain_grad(loss)(w, part) for part in td.unbind(0)])
    assert_close(vmap(grad(loss), (None, 0))(w, td), want)


def test_an_ensemble_whose_parameters_are_a_tensordict():
    members, x = [nn.GRU(3, 4).double() for _ in range(3)], torch.randn(5, 3).double()

    def run(parameters):
        with parameters.to_module(members[0]):
            return members[0](x)[0]

    got = vmap(run)(TensorDict.from_modules(*members))
    assert_close(got, torch.stack([member(x)[0] for member in members]))


def test_per_sample_gradients_of_parameters_in_a_tensordict():
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    parameters, xs = TensorDict.from_module(net).data, torch.randn(5, 3).double()

    def loss(parameters, x):
        with parameters.to_module(net):
            return net(x).sin().sum()

    got = vmap(lambda x: grad(loss)(parameters, x).flatten_keys().to_dict())(xs)
    names, leaves = zip(*net.named_parameters(), strict=True)
    want = loop(lambda x: torch.autograd.grad(net(x).sin().sum(), leaves))(xs)
    assert_close(got, dict(zip(names, want, strict=True)))


@pytest.mark.parametrize("dim", [0, 1])
def test_through_samples_that_disagree(dim):
    def f(sample):
        sample["a"].mul_(2)
        y = sample["a"].sin() if sample["inner", "b"].sum() > 0 else sample["a"].cos()
        return TensorDict(y=y, inner=sample["inner"], batch_size=sample.batch_size)

    given = TensorDict(a=torch.randn(5, 6, 2), inner={"b": torch.randn(5, 6)}, batch_size=[5, 6])
    twin = given.clone()
    got, want = vmap(f, dim, dim)(given), torch.stack(list(map(f, twin.unbind(dim))), dim)
    assert got.batch_size == want.batch_size
    torch.testing.assert_close(got.to_dict(), want.to_dict())
    torch.testing.assert_close(given.to_dict(), twin.to_dict())


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 8, batch_first=True), nn.Linear(8, 1)

    def forward(self, observations):
        return self.head(self.lstm(observations)[0])


def test_torchrl_estimates_advantages_with_a_stock_lstm_critic():
    """GAE evaluates the critic on this and the next observations in one vmap."""
    critic = Critic().double()
    now, following = torch.randn(2, 4, 7, 3).double()
    reward, done = torch.randn(4, 7, 1).double(), torch.zeros(4, 7, 1, dtype=torch.bool)
    after = {"observation": following, "reward": reward, "done": done, "terminated": done}
    rollout = TensorDict({"observation": now, "next": after}, [4, 7])
    network = TensorDictModule(critic, ["observation"], ["state_value"])
    GAE(gamma=0.5, lmbda=0.25, value_network=network, average_gae=False)(rollout)

    want = (reward + 0.5 * critic(following) - critic(now)).detach()
    for t in reversed(range(6)):
        want[:, t] += 0.125 * want[:, t + 1]
    assert_close(rollout["advantage"], want)
