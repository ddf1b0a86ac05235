"""The stock kernels that the overlay replaces, by dispatch key.

A replacement hides any later fix of upstream's. So each has its reason, and a reproducer that fails
on stock torch for each of its operators, which it calls `op`. test/overlay/reproducers.py has the
names that it may use. Every other kernel of ours gives way if the running torch has one.
"""

from typing import NamedTuple


class Replacement(NamedTuple):
    """Kernels of stock that share a fault. The reason speaks of stock's kernel as "it"."""

    #: Their names, with spaces between them.
    operators: str
    reason: str
    reproducer: str


# Adding a forward formula takes a new kernel, which keeps stock's node.
_NO_TANGENT = "It has no forward derivative."

_FORMULAS = [
    Replacement(
        "_batch_norm_with_update _native_batch_norm_legit _native_batch_norm_legit.no_stats "
        "cudnn_batch_norm miopen_batch_norm native_batch_norm native_layer_norm",
        "The tangent reads saved statistics, which have no derivative.",
        "derives('ff', normalising(op), rand(4, 3))",
    ),
    Replacement(
        "batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward "
        "native_batch_norm_backward native_layer_norm_backward",
        "The double backward reads saved statistics, which have no derivative.",
        "derives('rrr', normalising(op), rand(4, 3))",
    ),
    Replacement(
        "_weight_norm_interface",
        "The backward reads saved norms, which have no derivative.",
        "derives('rr', op, rand(2, 3), rand(2, 1))",
    ),
    Replacement(
        "_cdist_forward",
        _NO_TANGENT,
        "derives('f', lambda x, y: op(x, y, 3, None), rand(2, 3), rand(4, 3))",
    ),
    Replacement("_euclidean_dist", _NO_TANGENT, "derives('f', op, rand(2, 3), rand(4, 3))"),
    Replacement("_pdist_forward", _NO_TANGENT, "derives('f', op, rand(4, 3))"),
    Replacement("cholesky", _NO_TANGENT, "derives('f', lambda a: op(a @ a.T), rand(3, 5))"),
    Replacement("ormqr", _NO_TANGENT, "derives('f', op, rand(3, 2), rand(2), rand(3, 3))"),
    Replacement("hardsigmoid_backward", _NO_TANGENT, "derives('f', op, rand(3), rand(3))"),
    Replacement(
        "huber_loss_backward soft_margin_loss_backward",
        _NO_TANGENT,
        "derives('fr', lambda x: loss_of(op)(x, tensor([1, -1])), rand(2))",
    ),
    Replacement(
        "_ctc_loss _ctc_loss.Tensor",
        "It has neither a forward nor a second derivative.",
        "n = (lambda k: ids(k)) if 'Tensor' in str(op) else (lambda k: [k])\n"
        "derives('fr', lambda x: op(x.log_softmax(2), ids([1]), n(3), n(1)), rand(3, 1, 2))",
    ),
    Replacement(
        "multi_margin_loss_backward",
        "It has no derivative.",
        "derives('rr', lambda x: F.multi_margin_loss(x, ids(0), p=2), rand(1, 3))",
    ),
    Replacement(
        "multilabel_margin_loss_backward",
        "It has no derivative.",
        "derives('rr', lambda x: F.multilabel_margin_loss(x * x, ids([0, -1])), rand(1, 2))",
    ),
    Replacement(
        "segment_reduce",
        "It has neither a forward nor a second derivative.",
        "derives('rr', lambda x: op(x * x, 'mean', lengths=ids(1, 2)), rand(3))",
    ),
    Replacement(
        "_log_softmax _softmax logsumexp",
        "The tangent overwrites an exponential that its own graph has saved.",
        "tangent_has_gradient(lambda x: op(x, 0, False))",
    ),
    Replacement(
        "masked_scatter_backward",
        "The tangent has the shape of the argument, not that of the result.",
        "derives('f', lambda g: op(g, tensor([1, 0, 1]) > 0, [2]), rand(3))",
    ),
    Replacement(
        "_pack_padded_sequence",
        _NO_TANGENT,
        "derives('f', lambda x: op(x, ids(2, 1), False), rand(2, 2))",
    ),
    Replacement(
        "_embedding_bag",
        "It has neither a forward nor a second derivative.",
        "derives('rr', lambda w: op(w, ids(0, 2), ids(0))[0].sin(), rand(3, 2))",
    ),
    Replacement(
        "_scaled_dot_product_flash_attention_for_cpu "
        "_scaled_dot_product_flash_attention_for_cpu_backward",
        "It has neither a forward nor a second derivative.",
        "derives('fr', F.scaled_dot_product_attention, *rand(3, 1, 1, 2, 4))",
    ),
    Replacement(
        "_scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward "
        "_scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward "
        "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward",
        "It has neither a forward nor a second derivative.",
        "derives('rr' if 'backward' in str(op) else 'f', attending(op), *rand(3, 1, 1, 2, 4))",
    ),
    Replacement(
        "_safe_softmax",
        "The tangent has a gradient of NaN in a row that is masked entirely.",
        "derives('rf', lambda x: op(x - torch.inf, 0), rand(3))",
    ),
    Replacement(
        "_linalg_det",
        "The tangent is zero at singular matrices, and the Hessian NaN at the identity.",
        "derives('f', op, tensor([[1, 2], [2, 4]])); derives('rr', op, torch.eye(3).double())",
    ),
    Replacement(
        "_linalg_slogdet",
        "Its formulas read saved factors, which have no derivative.",
        "derives('ff', f := lambda a: op(a)[1], rand(3, 3)); gradient_has_tangent(f, rand(3, 3))",
    ),
    Replacement(
        "_linalg_solve_ex",
        "Its formulas read saved factors, which have no derivative.",
        "derives('ff', op, rand(3, 3), b := rand(3, 2))\n"
        "gradient_has_tangent(lambda a: op(a, b)[0].sum(), rand(3, 3))",
    ),
    Replacement(
        "_linalg_eigh linalg_eig",
        "The tangent divides by zero on a diagonal that it then clears.",
        "derives('rf', lambda a: op(a + a.T)[1].abs(), rand(3, 3))",
    ),
    Replacement(
        "linalg_cholesky_ex",
        "The tangent is not the transpose of the backward, unless it is Hermitian.",
        "has_one_jacobian(op, tensor([[2, 1], [1, 2]]))",
    ),
    Replacement(
        "cholesky_inverse",
        "The tangent multiplies its matrices in the wrong order.",
        "derives('f', lambda a: op(a.tril()), rand(3, 3) + 1)",
    ),
    Replacement(
        "cholesky_solve",
        "The tangent takes a square matrix beside a stack of factors for vectors.",
        "derives('f', lambda b, a: op(b, a.tril()), rand(3, 3), rand(3, 3, 3) + 1)",
    ),
    Replacement(
        "triangular_solve",
        "The tangent reads the triangle that the solver does not.",
        "derives('f', op, rand(3, 2), rand(3, 3) + 1)",
    ),
    Replacement(
        "linalg_householder_product",
        "The tangent detaches the result, and inverts reflectors that may be singular.",
        "derives('ff', op, rand(3, 2), rand(2))\n"
        "derives('f', op, tensor([[1], [1]]), tensor([0.5]))",
    ),
    Replacement(
        "block_diag",
        "The backward forgets that an empty vector takes up a row.",
        "derives('r', lambda x: op([rand(0), x]), rand(2, 2))",
    ),
    Replacement(
        "add.Tensor div.Tensor mul.Tensor sub.Tensor",
        "A Python number widens the tangent of a result with no dimensions.",
        "x = torch.tensor(2.0); assert jvp(lambda x: op(x, 0.5), (x,), (x,))[1].dtype == x.dtype",
    ),
    Replacement(
        "div.Tensor_mode",
        "A Python number widens the tangent of a result with no dimensions.",
        "x, f = torch.tensor(2.0), lambda x: op(x, 0.5, rounding_mode=None)\n"
        "assert jvp(f, (x,), (x,))[1].dtype == x.dtype",
    ),
    Replacement(
        "cumprod cumprod_",
        "The tangent has a wrong derivative at zeros.",
        "derives('ff', lambda x: op(x, 0), tensor([2, 0, 0, 3]))",
    ),
    Replacement(
        "logcumsumexp",
        "The tangent underflows over a wide range of values.",
        "derives('f', lambda x: op(x, 0), tensor([-50, -49, 0]))",
    ),
    Replacement(
        "scatter_reduce.two scatter_reduce_.two",
        "The tangent of a product is zero.",
        "derives('f', lambda x, y: op(x, 0, ids(0, 0), y, 'prod'), rand(1), rand(2))",
    ),
    Replacement(
        "index_reduce index_reduce_",
        "A self that is left out, but ties with the extreme, takes a share of the gradient.",
        "f = lambda y: op(tensor([0]), 0, ids(0), y, 'amax', include_self=False)\n"
        "derives('r', f, tensor([0]))",
    ),
    Replacement(
        "index_fill.int_Tensor index_fill_.int_Tensor",
        "The value's gradient calls unique, which vmap refuses.",
        "maps(grad(lambda v, i: op(v.expand(3), 0, i, v).sum()), rand(2), ids([0, 0], [1, 2]))",
    ),
    Replacement(
        "max_unpool2d max_unpool3d",
        "The backward views indices that need not be contiguous.",
        "derives('r', unpooling(op), rand(2, 2))",
    ),
    Replacement(
        "glu glu_backward",
        "The tangent is an operator that has none itself.",
        "derives('ffr', F.glu, rand(4))",
    ),
    Replacement(
        "mse_loss_backward",
        "The tangent writes into that of a constant target.",
        "derives('fr', lambda x: F.mse_loss(x, tensor([1, 2])), rand(2))",
    ),
    Replacement(
        "gelu_backward",
        "An overflow makes its second derivative NaN.",
        "derives('rrr', lambda x: F.gelu(x, approximate='tanh'), tensor([30]))",
    ),
    Replacement(
        "mish mish_",
        "An overflow makes its second derivative NaN.",
        "derives('rr', op, tensor([1000]))",
    ),
    Replacement(
        "logaddexp logaddexp2",
        "An overflow makes its second derivative NaN.",
        "derives('rr', op, tensor([0]), tensor([2000]))",
    ),
    Replacement(
        "logit logit_",
        "A masked division by zero makes its second derivative NaN.",
        "derives('rr', lambda x: op(x, 0.1), tensor([0]))",
    ),
    Replacement(
        "pow.Tensor_Tensor pow_.Tensor",
        "A mask makes the mixed derivative zero at exponent 0.",
        "derives('rr', op, tensor([2]), tensor([0]))",
    ),
    Replacement(
        "pow.Scalar",
        "The second derivative is NaN for base 0.",
        "derives('rr', lambda e: op(0, e), tensor([2]))",
    ),
    Replacement(
        "sinc sinc_ special_i1",
        "A constant stands in for the derivative at zero, so higher ones are wrong.",
        "derives('rr', op, tensor([0])); derives('rrr', op, tensor([0]))",
    ),
    Replacement(
        "ldexp.Tensor ldexp_",
        "The gradient is zero for a negative integer exponent.",
        "derives('r', lambda x: op(x, ids(-1)), rand(1))",
    ),
]

_RULES = [
    Replacement(
        "bernoulli_.float",
        "It takes a tensor of an outer vmap for its own, and raises or recurses without end.",
        "each = lambda f: vmap(f, randomness='different')\n"
        "each(each(lambda x: op(x.clone(), 0.5)))(rand(2, 3, 4))",
    ),
    Replacement(
        "_cdist_forward",
        "It takes the operands for pointwise ones, and so a mapped vector for a matrix.",
        "maps(lambda x, y: op(x, y, 3, None), rand(2, 3), rand(2, 4, 3))",
    ),
    Replacement(
        "_cdist_backward",
        "It fails when only the gradient is mapped.",
        "x, y = rand(2, 3, 4); maps(lambda g: op(g, x, y, 2, torch.cdist(x, y)), rand(2, 3, 3))",
    ),
    Replacement(
        "_euclidean_dist",
        "It misaligns operands of different ranks.",
        "y = rand(2, 4, 3); maps(lambda x: op(x, y), rand(2, 5, 3))",
    ),
    Replacement(
        "_linalg_solve_ex",
        "It takes any right-hand side of lower rank for a stack of vectors.",
        "maps(op, rand(2, 2, 3, 3), rand(2, 3, 2))",
    ),
    Replacement(
        "linalg_lstsq", "It pads a vector to a row.", "maps(op, rand(2, 5, 3), rand(2, 5))"
    ),
    Replacement(
        "addbmm addmm addmv baddbmm",
        "It takes the formula literally, so a fractional factor promotes integers.",
        "maps(lambda *xs: op(*xs, beta=2.6), *integer_factors(op))",
    ),
    Replacement(
        "bmm",
        "It copies a shared operand for each sample.",
        "w = rand(2, 9, 9)\nassert largest(vmap(lambda x: op(x, w)), rand(9, 2, 1, 9)) <= 162",
    ),
    Replacement(
        "mm",
        "It reads a shared matrix once for each sample.",
        "w = rand(9, 9); assert 'bmm' not in operators_of(vmap(lambda x: op(w, x)), rand(9, 9, 2))",
    ),
    Replacement(
        "block_diag", "It loops over samples.", "batches(lambda x: op([x, x]), rand(2, 2, 2))"
    ),
    Replacement(
        "index_add index_add_",
        "It loops over samples that have their own index.",
        "batches(lambda x, i: op(x, 0, i, x * 2), rand(2, 2), ids([0, 1], [1, 1]))",
    ),
    Replacement(
        "index_fill.int_Scalar",
        "A negative index writes into another sample.",
        "maps(lambda x, i: op(x, 0, i, 5), rand(2, 3), ids([0], [-1]))",
    ),
    Replacement(
        "index_fill_.int_Scalar",
        "It loops over samples that have their own index.",
        "batches(lambda x, i: op(x, 0, i, 5), rand(2, 3), ids([0], [1]))",
    ),
    Replacement(
        "index_fill.int_Tensor index_fill_.int_Tensor",
        "It loops over samples that have their own value.",
        "batches(lambda x, v: op(x, 0, ids(1), v), rand(2, 3), rand(2))",
    ),
    Replacement(
        "embedding",
        "With a table for each sample, an index that is out of range reads the next table.",
        "maps(op, rand(2, 3, 1), ids([3], [0]))",
    ),
    Replacement(
        "slice_scatter",
        "It takes negative bounds for positions.",
        "maps(lambda x, y: op(x, y, 0, 0, -1), rand(2, 3), rand(2, 2))",
    ),
    Replacement(
        "repeat_interleave.Tensor",
        "It needs output_size even where the samples agree on it.",
        "maps(op, ids([1, 2], [3, 0]))",
    ),
]

_COMPOSITES = [
    Replacement(
        "ctc_loss.IntList",
        "Its mean writes the lengths through a pointer, which a transform's wrapper lacks.",
        "torch.func.grad(lambda x: op(x.log_softmax(2), ids([1]), [3], [1]))(rand(3, 1, 2))",
    ),
    Replacement(
        "poisson_nll_loss",
        "A masked logarithm makes the target's gradient NaN at zero.",
        "derives('r', lambda k: op(rand(1) * 0, k, True, True, 0, 1), tensor([0]))",
    ),
    Replacement("lstm.input", "oneDNN's kernel has no forward derivative.", "dual(op, 'cpu')"),
    Replacement(
        "gru.data gru.input gru_cell lstm.data lstm_cell",
        "The GPU's fused cells have no forward derivative.",
        "with FakeTensorMode(): dual(op, 'cuda')",
    ),
    Replacement(
        "rnn_relu.data rnn_relu.input rnn_tanh.data rnn_tanh.input",
        "cuDNN's kernel has no forward derivative.",
        "dual(op, gpu())",
    ),
]

_RANDOM_RULES = [
    Replacement("rrelu rrelu_", "It only raises.", "maps(op, rand(2, 3) - 0.5)"),
    Replacement(
        "rrelu_with_noise rrelu_with_noise_",
        "It only raises.",
        "maps(op, rand(2, 3) - 0.5, rand(2, 3))",
    ),
]

_FRONT_MODE = [
    Replacement(
        "linear",
        "It skips autocast, so under vmap a float32 bias widens the result.",
        "x = rand(2, 2).float()\nwith torch.autocast('cpu'):\n"
        "    assert vmap(op, (0, None, None))(x, x, x[0]).dtype == torch.bfloat16",
    ),
    Replacement(
        "binary_cross_entropy_with_logits",
        "It skips autocast, and promotes a half loss to the type of its weight.",
        "x = rand(2, 3).bfloat16()\n"
        "assert vmap(op)(x, x, x.float()).dtype == op(x, x, x.float()).dtype",
    ),
    Replacement("to_dense", "It drops a tangent.", "derives('f', op, rand(3))"),
]

_ZERO_TENSORS = [
    Replacement(
        "add.Tensor div.Tensor mul.Tensor sub.Tensor",
        "It finds its result's shape by running on the meta device, in Python. Since torch 2.16 "
        "it does not, but makes a symbolic size constant.",
        "calls = []\nsys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_filename))\n"
        "op(zero(2), rand(2))\nassert not any('_prims_common' in file for file in calls[:])\n"
        "assert keeps_a_symbolic_size(lambda x: op(zero(1), x))",
    ),
    Replacement(
        "add.Scalar mul.Scalar",
        "Under a dispatch mode it reads the memory that a ZeroTensor lacks, and crashes.",
        "assert operators_of(op, zero(0), 2)[0] != op.overloadpacket.__name__",
    ),
    Replacement(
        "_reshape_alias view",
        "A fake tensor's view is a real one on the meta device.",
        "sizes = [[2], [1]][: len(op._schema.arguments) - 1]\n"
        "with FakeTensorMode(): assert op(zero(2), *sizes).is_cpu",
    ),
]

REPLACEMENTS = {
    "Autograd": _FORMULAS,
    "FuncTorchBatched": _RULES,
    "CompositeImplicitAutograd": _COMPOSITES,
    "FuncTorchDynamicLayerFrontMode": _FRONT_MODE,
    "FuncTorchVmapMode": _RANDOM_RULES,
    "ZeroTensor": _ZERO_TENSORS,
}

#: The replacements, by dispatch key and operator.
OVERRIDES = {
    (key, operator): replacement
    for key, replacements in REPLACEMENTS.items()
    for replacement in replacements
    for operator in replacement.operators.split()
}
