"""Forward mode refuses a tangent that an operator would drop."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import jvp

from helpers.derivatives import standardise
from helpers.inputs import MEAN, VARIANCE, f64
from helpers.oracles import assert_close

X, LABELS = f64([0.2, 0.7], [0.6, 0.1]), torch.tensor([1, 0])

CONSTANTS = {
    "running_mean": lambda c: F.batch_norm(X, c, VARIANCE),
    "running_var": lambda c: F.batch_norm(X, MEAN, c),
    "weight of nll_loss": lambda c: F.nll_loss(X, LABELS, c),
    "weight of nll_loss2d": lambda c: F.nll_loss(X[..., None, None], LABELS[:, None, None], c),
    "weight of binary_cross_entropy": lambda c: F.binary_cross_entropy(X, X, c),
    "pos_weight": lambda c: F.binary_cross_entropy_with_logits(X, X, pos_weight=c),
    "target": lambda c: F.soft_margin_loss(X[0], c),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_tangent_that_would_be_dropped_is_refused(name):
    message = f"not differentiable with respect to argument '{name.split()[0]}'"
    if name != "pos_weight":  # A transform writes that loss out, and differentiates it.
        with pytest.raises(RuntimeError, match=message):
            jvp(CONSTANTS[name], (VARIANCE,), (MEAN,))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=message):
        CONSTANTS[name](forward_ad.make_dual(VARIANCE, MEAN))


def test_training_ignores_tangents_of_the_running_statistics():
    with forward_ad.dual_level():
        mean, variance = (forward_ad.make_dual(t.clone(), t.clone()) for t in (MEAN, VARIANCE))
        assert_close(F.batch_norm(X, mean, variance, training=True), standardise(X, 0))
