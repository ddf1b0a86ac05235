"""The arguments and results that jacrev, jacfwd and the other transforms take."""

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, jvp, vjp, vmap

from helpers.oracles import assert_close, plain_jacobian


@pytest.mark.parametrize("chunk_size", [1, 2, 100])
@pytest.mark.parametrize("argnums", [0, (2, 0)])
def test_jacfwd_in_chunks(chunk_size, argnums):
    def f(a, n, b):
        return {"y": a["x"].cumsum(0).sin() * b.sum() * n, "z": b * a["s"]}, {"n": n, "b": b}

    args = {"x": torch.randn(3), "s": torch.randn(())}, 2, torch.randn(2, 2)
    got, aux = jacfwd(f, argnums, has_aux=True, chunk_size=chunk_size)(*args)
    assert_close(got, jacrev(lambda *args: f(*args)[0], argnums)(*args))
    assert aux["n"] == 2 and torch.equal(aux["b"], args[2])


def test_a_jacobian_with_no_elements():
    x, none = torch.randn(3), torch.randn(0)
    for transform in (jacrev, jacfwd):
        assert transform(lambda x: x[:0])(x).shape == (0, 3)
        assert transform(lambda e: x + e.sum())(none).shape == (3, 0)


@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_only_what_is_differentiated_must_be_real(transform):
    def f(x, response):
        return (torch.fft.fft(x) * response).abs()

    x, response = torch.randn(4), torch.randn(4, dtype=torch.complex128)
    assert_close(transform(f)(x, response), plain_jacobian(f)(x, response))
    with pytest.raises(RuntimeError, match="Expected all inputs to be real"):
        transform(f, 1)(x, response)


def test_aux_may_hold_anything():
    def f(x):
        return x.sin().sum(), {"steps": 4, "state": None, "names": ["a"]}

    x = torch.randn(3)
    results = [transform(f, has_aux=True)(x) for transform in (grad, jacrev, jacfwd)]
    results += [vjp(f, x, has_aux=True), jvp(f, (x,), (x,), has_aux=True)]
    assert all(result[-1] == f(x)[1] for result in results)


@pytest.mark.parametrize(
    "argnums,complaint", [(0.0, "int or Tuple"), ((0, 0), "unique"), ((), "non-empty"), (2, "only")]
)
def test_jacfwd_names_what_is_wrong_with_argnums(argnums, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        jacfwd(torch.mul, argnums)(torch.ones(2), torch.ones(2))


def test_chunks_of_vmap_with_an_unmapped_result():
    x, scale = torch.randn(5, 3), torch.randn(3)
    got = vmap(lambda x: (x * scale, scale.exp()), out_dims=(1, None), chunk_size=2)(x)
    assert_close(got, ((x * scale).T, scale.exp()))


@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_numpy_and_lists_of_what_has_no_derivative(transform):
    constant, x = torch.tensor([2.0]), torch.randn(3)

    def f(x):
        return x * x.detach().numpy().max() * constant.numpy()[0] * x.sign().tolist()[0]

    assert_close(transform(f)(x), plain_jacobian(f)(x))
    with pytest.raises(RuntimeError, match=r"detach\(\)\.numpy\(\)"):
        transform(lambda x: x * (2 * x).numpy().max())(x)


def test_the_tangent_of_group_norm_with_its_channels_last():
    def f(x):
        return torch.nn.functional.group_norm(x.permute(0, 3, 1, 2), 2)

    x, v = torch.randn(2, 2, 3, 3, 4)
    assert_close(jvp(f, (x,), (v,))[1], (f(x + 1e-6 * v) - f(x - 1e-6 * v)) / 2e-6, 1e-6)
