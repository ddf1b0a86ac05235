"""Loss functions."""

import math

import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from helpers.derivatives import assert_derivative, tangent, with_and_without_shortcuts
from helpers.inputs import WILD, f64, fixed, integers, lengths
from helpers.oracles import assert_close, normal
from helpers.table import every_order, gradients, in_groups, large_and_shared, opinfos, table


def ctc(scores, targets, steps, sizes):
    return F.ctc_loss(scores.log_softmax(-1), targets + 1, steps + 5, sizes, reduction="none")


def ctc_of_short_targets(scores, targets):
    return F.ctc_loss(scores.log_softmax(-1), targets + 1, (6, 6), (2, 2), reduction="none")


test_table = table(
    opinfos(
        "ctc_loss gaussian_nll_loss kl_div margin_ranking_loss multi_margin_loss "
        "multilabel_margin_loss soft_margin_loss triplet_margin_loss"
    ),
    gradients("ctc", ctc, normal(7, 2, 4), integers(3, 2, 3), integers(3, 2), integers(4, 2)),
    gradients(
        "ctc concatenated", ctc, normal(7, 2, 4), integers(3, 3), integers(3, 2), lengths(3, 2)
    ),
    gradients(
        "ctc with lengths in tuples",
        lambda x, y: F.ctc_loss(x.log_softmax(-1), y + 1, (7, 6), (3, 2), reduction="sum"),
        *(normal(7, 2, 4), integers(3, 2, 3)),
    ),
    gradients(
        "ctc's mean with lengths in tuples",
        lambda x, y: F.ctc_loss(x.log_softmax(-1), y + 1, (7, 6), (3, 0)),
        *(normal(7, 2, 4), integers(3, 2, 3)),
    ),
    gradients(
        "ctc's mean of one sequence",
        lambda x, y: F.ctc_loss(x.log_softmax(-1), y + 1, (7,), (3,)),
        *(normal(7, 4), integers(3, 3)),
    ),
    gradients(
        "multi_margin",
        lambda x, y: F.multi_margin_loss(x, y, 2, weight=torch.arange(4.0).double()),
        *(normal(3, 4), integers(4, 3)),
    ),
    gradients(
        "multilabel_margin", F.multilabel_margin_loss, normal(3, 4), lambda: integers(5, 3, 4)() - 1
    ),
    every_order("huber_loss", F.huber_loss, normal(6), normal(6), oracle=F.smooth_l1_loss),
    every_order(
        "soft_margin_loss",
        lambda x: F.soft_margin_loss(x, fixed(1, -1, 1)()),
        normal(3),
        oracle=lambda x: F.softplus(-x * fixed(1, -1, 1)()).mean(),
    ),
    large_and_shared("ctc", ctc_of_short_targets, normal(6, 2, 6000), integers(5, 2, 2)),
    large_and_shared("multi_margin", F.multi_margin_loss, normal(8, 9000), integers(9000, 8)),
    in_groups("soft_margin_loss", lambda x: F.soft_margin_loss(x, x.sign())),
)


def test_hessian_vector_product_of_mse_loss_with_a_constant_target():
    x, target, v = normal(3, 4)()
    assert_close(
        torch.func.jvp(torch.func.grad(lambda s: F.mse_loss(s, target)), (x,), (v,))[1], v / 2
    )


def test_poisson_nll_loss_at_zero_targets():
    def f(p):
        return F.poisson_nll_loss(p[0], p[1], full=True)

    def mapped(p):
        return vmap(f)(p[None])[0]

    for g in (f, mapped):
        assert_derivative(g, 1, f64(1, 0), f64(math.e, -1))
        assert_derivative(g, 2, f64(1, 0), f64([math.e, -1], [-1, 0]))
    assert_close(f(f64(1, 3)), f64(math.e - 6 + 3 * math.log(3) + math.log(6 * math.pi) / 2)[0])


@WILD
@with_and_without_shortcuts
def test_the_linear_part_of_huber_loss_has_no_curvature(wild):
    slope = grad(lambda x: F.huber_loss(x, torch.zeros_like(x), reduction="sum"))
    assert_close(tangent(slope, f64(0.5, 7), f64(2, wild)), f64(2, 0))


def test_linearize_of_ctcs_mean_with_lengths_in_lists():
    def f(x):
        return F.ctc_loss(x.log_softmax(2), torch.tensor([[1, 2, 3], [2, 1, 1]]), [6, 5], [3, 2])

    x, v = normal(2, 6, 2, 4)()
    want = (f(x + 1e-6 * v) - f(x - 1e-6 * v)) / 2e-6
    assert_close(torch.func.linearize(f, x)[1](v), want, 1e-6)
