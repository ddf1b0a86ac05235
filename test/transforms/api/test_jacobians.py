"""The arguments and results that jacrev, jacfwd and the other transforms take."""

import itertools

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, jvp, vjp, vmap

from helpers.compiling import compiled
from helpers.oracles import assert_close, plain_jacobian, plain_jvp
from helpers.sparsity import dense_jacobian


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


def _wave(x, w):
    return {
        "psi": torch.linalg.det(w + (1j * x).exp()).log(),
        "both": [x.sin(), (w @ w[0] * x).conj()],
    }


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_complex_results_of_real_arguments(transform, chunk_size):
    x, w = torch.randn(3), torch.randn(3, 3, dtype=torch.complex128)
    jacobian = transform(
        lambda a: (_wave(a["x"], w), 1j * a["x"]), has_aux=True, chunk_size=chunk_size
    )
    got, aux = jacobian({"x": x})
    assert_close(got["psi"]["x"], dense_jacobian(lambda x: _wave(x, w)["psi"], x)[0])
    assert_close(got["both"][1]["x"], dense_jacobian(lambda x: _wave(x, w)["both"][1], x))
    assert_close(got["both"][0]["x"], x.cos().diag())
    assert_close(aux, 1j * x)


@pytest.mark.parametrize("outer, inner", itertools.product([jacrev, jacfwd], repeat=2))
def test_the_hessian_of_a_complex_result(outer, inner):
    xs = torch.randn(2, 3)
    second = vmap(outer(inner(lambda x: (1j * x).exp().sum())))
    assert_close(second(xs), -(1j * xs).exp().diag_embed())


@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_compiled_in_chunks_with_a_complex_result(transform):
    if transform is jacrev and torch.__version__ < "2.13":
        pytest.skip("there Dynamo cannot trace jacrev's chunks of several results, as on stock")

    def f(a, response):
        return (a["x"] * a["y"].sum()).cumsum(0) * response, a["y"] + 1

    args = {"x": torch.randn(3), "y": torch.randn(2)}, torch.randn(3, dtype=torch.complex128)
    want = transform(f, has_aux=True)(*args)
    assert_close(compiled(transform(f, has_aux=True, chunk_size=2))(*args), want)
    assert_close(compiled(lambda *a: transform(f, has_aux=True, chunk_size=4)(*a))(*args), want)


VIEWS = {
    "conjugate": torch.conj,
    "adjoint": torch.adjoint,
    "negative": lambda z: z.conj().imag,
    "part": lambda z: z.conj()[1:],
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("f", [torch.conj, torch.t, lambda z: z[0].sin(), lambda z: z.real * z])
def test_jvp_at_a_conjugate_view(name, f):
    primal = VIEWS[name](torch.randn(3, 2, dtype=torch.complex128))
    tangents = torch.randn(2, *primal.shape, dtype=primal.dtype)
    resolved = primal.resolve_conj().resolve_neg()
    want = torch.stack([plain_jvp(lambda z: [f(z)], [resolved], [t])[0] for t in tangents])
    assert_close(jvp(f, (primal,), (tangents[0],))[1], want[0])
    assert_close(vmap(lambda t: jvp(f, (primal,), (t.conj(),))[1])(tangents.conj()), want)


@pytest.mark.parametrize("shape", [(), (3,), (3, 1)])
def test_masked_select_of_an_argument_that_is_broadcast(shape):
    def f(x):
        return x.masked_select(torch.eye(3).bool()).sin()

    x = torch.randn(shape)
    assert_close(jacrev(f)(x), plain_jacobian(f)(x))
