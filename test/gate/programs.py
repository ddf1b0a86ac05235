"""Samples for the operators that no OpInfo of a like name reaches.

A program yields functions with their arguments. Whatever they call is recorded, and their backward
too if an argument requires a gradient.
"""

import functools
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch.func import grad, jvp, vmap
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

from .recorder import record, record_transformed

aten = torch.ops.aten
_PROGRAMS = defaultdict(list)

#: The OpInfos that reach an operator, where its name does not tell.
SOURCES = {
    "_safe_softmax": "scaled_dot_product_attention",
    "_trilinear": "bilinear",
    "cummaxmin_backward": "cummax",
    "grid_sampler_2d": "grid_sample",
    "grid_sampler_3d": "grid_sample",
    "moveaxis": "movedim",
    "slogdet": "linalg_slogdet",
}


def reaches(stems):
    def register(program):
        for stem in stems.split():
            _PROGRAMS[stem].append(program)
        return program

    return register


def rand(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def leaf(*shape, dtype=torch.float64):
    return rand(*shape, dtype=dtype).requires_grad_()


def positive(*shape):
    return rand(*shape).abs() + 0.5


def transformed(f):
    """Marks a function whose calls are to be recorded below its transforms."""
    f.is_transformed = True
    return f


def calls_of(stem, wanted):
    torch.manual_seed(0)
    calls = []
    for program in _PROGRAMS[stem]:
        for function, *args in program():
            run = functools.partial(function, *args)
            if getattr(function, "is_transformed", False):
                calls += record_transformed(wanted, run)
            else:
                inputs = [x for x in tree_leaves(args) if torch.is_tensor(x) and x.requires_grad]
                calls += record(wanted, run, inputs)
    return calls


@reaches("_assert_async")
def _assertions():
    for x in (torch.tensor(True), positive(1), torch.tensor(0)):
        yield aten._assert_async, x
        yield aten._assert_async.msg, x, "it failed"


@reaches(
    "_coalesce _indices _sparse_addmm _sparse_coo_tensor_unsafe _to_dense _values coalesce indices "
    "_sparse_coo_tensor_with_dims_and_tensors is_coalesced sparse_coo_tensor sparse_dim values"
)
def _sparse():
    places, options = torch.tensor([[0, 2, 0], [1, 0, 1]]), {"layout": torch.sparse_coo}
    options |= {"dtype": torch.float64, "device": torch.device("cpu")}
    a = torch.sparse_coo_tensor(places, rand(3), (3, 2))
    yield aten._sparse_addmm, leaf(3, 4), a, leaf(2, 4)
    for op in (aten.sparse_coo_tensor.indices_size, aten._sparse_coo_tensor_unsafe):
        yield functools.partial(op, **options), places, rand(3), [3, 2]
    with_dims = functools.partial(aten._sparse_coo_tensor_with_dims_and_tensors, **options)
    yield with_dims, 2, 0, [3, 2], places, rand(3)
    for op in (aten._coalesce, aten._indices, aten._to_dense, aten._values, aten.coalesce):
        yield op, a
    for op in (aten.indices, aten.is_coalesced, aten.sparse_dim, aten.values):
        yield op, a.coalesce()


@reaches("_grouped_mm")
def _grouped():
    for a, b in (((8, 8), (2, 8, 8)), ((2, 8, 8), (8, 8)), ((2, 8, 8), (2, 8, 8))):
        ends = None if len(a) == len(b) else torch.tensor([4, 8], dtype=torch.int32)
        yield aten._grouped_mm, rand(*a, dtype=torch.float32), rand(*b, dtype=torch.float32), ends


@reaches("_neg_view")
def _negative():
    yield aten._neg_view, leaf(2, 3)


@reaches("_batch_norm_no_update _native_batch_norm_legit_no_training batch_norm_backward")
def _batch_norms():
    for shape in ((4, 3), (2, 3, 4)):
        args = rand(*shape), rand(3), rand(3), rand(3), positive(3), 0.1, 1e-5
        yield aten._batch_norm_no_update, *args
        yield aten._native_batch_norm_legit_no_training, *args
        yield aten._batch_norm_with_update, leaf(*shape), leaf(3), leaf(3), *args[3:]


@reaches("_cdist_backward _cdist_gradient _euclidean_dist")
def _distances():
    for lead, p in (((), 2.0), ((2,), 1.0), ((), 3.0), ((), torch.inf), ((2,), 0.5)):
        a, b = rand(*lead, 3, 2), rand(*lead, 4, 2)
        yield aten._euclidean_dist, a, b
        for gradient in (aten._cdist_backward, aten._cdist_gradient):
            yield gradient, rand(*lead, 3, 4), a, b, p, torch.cdist(a, b, p)


@reaches("_conj _conj_physical conj conj_physical view_as_real")
def _complex():
    for shape in ((3, 2), (4,), ()):
        for f in (aten._conj_copy, aten._conj_physical, aten.conj, aten.view_as_real_copy):
            yield f, rand(*shape, dtype=torch.complex128)
        yield aten.conj_physical_, rand(*shape, dtype=torch.complex128)


@reaches("ctc_loss _ctc_loss _ctc_loss_backward")
def _ctc():
    padded, lengths = torch.tensor([[1, 2, 2], [3, 1, 0]]), ([6, 5], [3, 2])
    for targets, zero_infinity in ((padded, False), (padded.flatten()[:5], True)):
        for given in (lengths, [torch.tensor(n) for n in lengths]):
            args = rand(6, 2, 4).log_softmax(2), targets, *given, 0
            yield aten._ctc_loss, *args, zero_infinity
            saved = aten._ctc_loss(*args, zero_infinity)
            yield aten._ctc_loss_backward, rand(2), *args[:4], *saved, 0, zero_infinity
            for reduction in range(3):
                yield aten.ctc_loss, *args, reduction, zero_infinity


@reaches("_dirichlet_grad _standard_gamma_grad")
def _samplers():
    for shape in ((3,), (2, 4)):
        alpha = positive(*shape)
        yield aten._standard_gamma_grad, alpha, positive(*shape)
        yield aten._dirichlet_grad, rand(*shape).softmax(-1), alpha, alpha + 2


@reaches("_embedding_bag_forward_only _embedding_bag_dense_backward")
def _bags():
    ids, offsets = torch.tensor([1, 0, 2, 4, 1]), torch.tensor([0, 2, 2])
    for mode, weights, padding in ((0, rand(5), -1), (0, rand(5), 1), (1, None, 0), (2, None, 1)):
        args = rand(5, 3), ids, offsets, False, mode, False, weights, False, padding
        yield aten._embedding_bag_forward_only, *args
        saved = torch.tensor([0, 0, 2, 2, 2]), *aten._embedding_bag(*args)[2:]
        rest = 5, False, mode, weights, padding
        yield aten._embedding_bag_dense_backward, rand(3, 3), ids, *saved, *rest


@reaches(
    "_linalg_cofactor _linalg_small_det _linalg_small_lu _linalg_small_slogdet _linalg_small_solve"
)
def _small_matrices():
    for lead, n in (((), 3), ((2,), 4), ((), 1)):
        a = rand(*lead, n, n)
        for f in (aten._linalg_small_det, aten._linalg_small_lu, aten._linalg_small_slogdet):
            yield f, a
        yield aten._linalg_small_solve, a, rand(*lead, n, 2)
        yield transformed(lambda a: jvp(grad(lambda a: a.det().sum()), (a,), (a.cos(),))), a


@reaches("_block_diag_batched")
def _blocks():
    yield aten._block_diag_batched, [rand(2, 2, 3), rand(2, 1, 2)]
    yield aten._block_diag_batched, [rand(3, 2)]


def _recurrent_layers(dtype=torch.float64):
    options = {"dtype": dtype}
    yield torch.nn.LSTM(2, 3, **options)
    yield torch.nn.GRU(2, 3, batch_first=True, **options)
    yield torch.nn.RNN(2, 3, **options)
    yield torch.nn.RNN(2, 3, nonlinearity="relu", **options)
    options |= {"bias": False, "bidirectional": True}
    yield torch.nn.LSTM(2, 3, proj_size=2, **options)
    yield torch.nn.GRU(2, 3, **options)
    yield torch.nn.RNN(2, 3, **options)
    yield torch.nn.RNN(2, 3, nonlinearity="relu", **options)


@reaches("gru lstm rnn_relu rnn_tanh")
def _layers():
    for layer in _recurrent_layers():
        yield layer, rand(3, 2, 2)
        yield layer, pack_padded_sequence(rand(3, 2, 2), [3, 1])


@reaches("gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell")
def _cells():
    relu = functools.partial(torch.nn.RNNCell, nonlinearity="relu")
    for kind in (torch.nn.GRUCell, torch.nn.LSTMCell, torch.nn.RNNCell, relu):
        for bias in (True, False):
            state = (rand(4, 3), rand(4, 3)) if kind is torch.nn.LSTMCell else rand(4, 3)
            yield kind(2, 3, bias=bias, dtype=torch.float64), rand(4, 2), state


@reaches("_rnn_scan _rnn_linear_scan _rnn_cell_hvp _rnn_weight_grad")
def _scans():
    def hessian_product(layer, x):
        def loss(weights):
            return torch.func.functional_call(layer, weights, x)[0].sin().sum()

        weights = {name: w.detach() for name, w in layer.named_parameters()}
        return jvp(grad(loss), (weights,), (weights,))

    for layer in _recurrent_layers():
        yield (
            transformed(lambda *args: vmap(hessian_product, (None, 0))(*args)),
            layer,
            rand(2, 3, 2, 2),
        )


@reaches("mkldnn_rnn_layer_backward")
def _onednn_layer():
    yield torch.nn.LSTM(2, 3), leaf(3, 2, 2, dtype=torch.float32)


@reaches("_thnn_differentiable_gru_cell_backward _thnn_differentiable_lstm_cell_backward")
def _cell_backwards():
    for bias in (rand, lambda n: None):
        gru = rand(2, 3), rand(2, 9), rand(2, 9), rand(2, 3), bias(9), bias(9)
        yield aten._thnn_differentiable_gru_cell_backward, *gru
        lstm = rand(2, 3), rand(2, 3), rand(2, 12), rand(2, 12), bias(12), bias(12)
        yield aten._thnn_differentiable_lstm_cell_backward, *lstm, rand(2, 3), rand(2, 3)


@reaches("_pack_padded_sequence _pack_padded_sequence_backward _pad_packed_sequence pad_sequence")
def _packing():
    for batch_first in (False, True):
        lengths = torch.tensor([3, 2, 2])
        yield aten._pack_padded_sequence, leaf(3, 3, 2), lengths, batch_first
        yield aten._pad_packed_sequence, rand(6, 2), torch.tensor([3, 2, 1]), batch_first, 0.5, 4
        yield aten.pad_sequence, [rand(3, 2), rand(1, 2)], batch_first, 0.5


@reaches(
    "_scaled_dot_product_flash_attention_for_cpu"
    " _scaled_dot_product_flash_attention_for_cpu_backward"
)
def _attention():
    for is_causal, mask in ((False, rand(3, 5)), (True, None), (False, None)):
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        args = leaf(2, 2, 3, 4), leaf(2, 2, 5, 4), leaf(2, 2, 5, 4), 0.0, is_causal
        yield functools.partial(flash, attn_mask=mask), *args


@reaches(
    "_weight_norm _weight_norm_interface _weight_norm_interface_backward norm_except_dim"
    " _weight_norm_differentiable_backward"
)
def _weight_norms():
    for shape, dim in (((3, 1), 0), ((1, 4), 1)):
        v, g = rand(3, 4), rand(*shape)
        for f in (aten._weight_norm, aten._weight_norm_interface):
            yield f, v, g, dim
        yield aten.norm_except_dim, v, 2, dim
        norms = torch.norm_except_dim(v, 2, dim)
        for f in (aten._weight_norm_interface_backward, aten._weight_norm_differentiable_backward):
            yield f, rand(3, 4), v, g, norms, dim


@reaches(
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d"
    " _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward"
    " _upsample_nearest_exact3d_backward _upsample_lanczos2d_aa _upsample_lanczos2d_aa_backward"
)
def _resampling():
    for options in ({"size": 4}, {"scale_factor": 0.7}):
        resize = functools.partial(F.interpolate, **options)
        for rank in (1, 2, 3):
            yield functools.partial(resize, mode="nearest-exact"), leaf(2, 2, *[3] * rank)
        yield functools.partial(resize, mode="lanczos", antialias=True), leaf(2, 2, 3, 5)


@reaches("grid_sampler_3d_backward")
def _volumes():
    for mode in "bilinear", "nearest":
        sample = functools.partial(F.grid_sample, mode=mode, align_corners=False)
        yield sample, leaf(2, 1, 3, 4, 2), leaf(2, 2, 1, 3, 3)


@reaches("affine_grid_generator affine_grid_generator_backward")
def _grids():
    yield F.affine_grid, leaf(2, 2, 3), (2, 1, 3, 4), False
    yield F.affine_grid, leaf(2, 3, 4), (2, 1, 2, 3, 2), True


@reaches("conv_tbc conv_tbc_backward")
def _time_first_convolutions():
    for pad in (0, 1):
        yield torch.conv_tbc, leaf(5, 2, 3), leaf(2, 3, 4), leaf(4), pad


@reaches("fractional_max_pool2d fractional_max_pool2d_backward")
@reaches("fractional_max_pool3d fractional_max_pool3d_backward")
def _fractional_pools():
    for lead in ((2,), ()):
        for rank, f in ((2, aten.fractional_max_pool2d), (3, aten.fractional_max_pool3d)):
            draws = torch.rand(*(lead or (1,)), 2, rank, dtype=torch.float64)
            yield f, leaf(*lead, 2, *[5] * rank), [2] * rank, [3] * rank, draws


@reaches("glu_jvp glu_backward_jvp infinitely_differentiable_gelu_backward gelu")
def _activations():
    x, dx, g, dg = rand(3, 4), rand(3, 4), rand(3, 2), rand(3, 2)
    yield aten.glu_jvp, F.glu(x), x, dx, 1
    yield aten.glu_backward_jvp, aten.glu_backward(g, x, 1), g, x, dg, dx, 1
    yield aten.infinitely_differentiable_gelu_backward, dx, x


@reaches("copy zero detach flatten_dense_tensors unflatten_dense_tensors unsafe_split_with_sizes")
@reaches("chain_matmul vander native_channel_shuffle fill_diagonal embedding_renorm nonzero_numpy")
def _plain_calls():
    for rows in (3, 1):
        x = rand(rows, 4)
        yield aten.copy, x, rand(4)
        yield aten.copy, x, rand(rows, 4)
        yield aten.zero, x
        yield aten.detach_copy, x
        yield aten.nonzero_numpy, x
        yield aten.flatten_dense_tensors, [x, rand(2)]
        yield aten.unflatten_dense_tensors, rand(4 * rows + 2), [x, rand(2)]
        yield aten.unsafe_split_with_sizes, x, [1, 3], 1
        yield aten.chain_matmul, [x, rand(4, 2), rand(2, 5)]
        yield aten.vander, rand(4), rows, rows == 1
        yield aten.native_channel_shuffle, rand(rows, 4, 2), 2
        yield aten.fill_diagonal_, rand(7, rows + 1), 2.0, rows == 1
        yield aten.embedding_renorm_, rand(5, 3), torch.tensor([1, 4, 1]), 0.5, float(rows)


@reaches("histogramdd linalg__powsum linalg_cond matrix_exp_backward moveaxis norm scatter slogdet")
@reaches("slice slice_scatter to_dense to_dense_backward view view_as_complex")
def _rare_overloads():
    for n in (3, 2):
        x, index = rand(n, n), torch.tensor([[1, 0], [1, 1]])
        yield aten.histogramdd.int_bins, rand(6, 2), n
        yield (lambda x, n: aten.linalg__powsum(x, n, [1])), x, n
        yield aten.linalg_cond.p_str, x, "fro" if n == 3 else "nuc"
        yield aten.matrix_exp_backward, x, rand(n, n)
        yield aten.moveaxis.int, rand(2, n, 4), 0, -1
        yield functools.partial(aten.norm.ScalarOpt_dtype, dtype=torch.float64), x, n
        yield (
            functools.partial(aten.norm.ScalarOpt_dim_dtype, dtype=torch.float64),
            x,
            n,
            [1],
            n == 2,
        )
        for source in (rand(2, 2), 1.5):
            yield (
                functools.partial(aten.scatter, reduce="add" if n == 3 else "multiply"),
                x,
                0,
                index,
                source,
            )
        yield aten.slogdet, x
        yield aten.slice_copy, rand(n, 5), 1, 1, 5, n
        yield aten.slice_scatter, rand(n, 5), rand(n, 2), 1, 1, 5, n
        yield aten.to_dense, x
        yield aten.to_dense_backward, x, rand(n, n)
        yield aten.view.dtype, x, torch.int64 if n == 3 else torch.int32
        yield aten.view_as_complex_copy, rand(n, 2)


@reaches("embedding embedding_bag _embedding_bag histc scatter_reduce index_reduce")
def _options_that_opinfo_barely_exercises():
    ids, groups = torch.tensor([1, 0, 2, 0, 4, 3]), torch.tensor([0, 0, 1, 1, 2, 2])
    for by_frequency in (False, True):
        yield aten.embedding, rand(5, 3), ids.view(2, 3), 0, by_frequency
    for mode, weights in ((0, rand(6)), (1, None), (2, None)):
        bags = ids, torch.tensor([0, 3]), False, mode, False, weights, False, 0
        yield aten.embedding_bag.padding_idx, rand(5, 3), *bags
    yield aten.histc, rand(8), 4
    for f in (aten.scatter_reduce, aten.index_reduce):
        yield f, rand(3), 0, groups, rand(6), "prod"


@reaches("index_put _index_put_impl _has_compatible_shallow_copy_type")
def _assignments():
    columns, rows = torch.tensor([3, 0]), torch.tensor([[0], [2]])
    for indices, values, accumulate in (
        ([None, columns], rand(3, 2, 2), False),
        ([None, columns], rand(), True),
        ([rows, None, columns // 2], rand(4), False),
        ([rows, columns], rand(2, 2, 2), True),
    ):
        for f in (aten.index_put, aten.index_put_, aten._index_put_impl_):
            yield f, rand(3, 4, 2), indices, values, accumulate
    yield aten._has_compatible_shallow_copy_type, rand(3), rand(2)


@reaches("_unique unique_dim_consecutive where")
def _shapes_from_values():
    ids = torch.tensor([[1, 1], [1, 1], [0, 2]])
    yield aten._unique, ids, True, True
    yield aten.unique_dim_consecutive, ids, 0, True, True
    yield aten.where.default, ids > 0


@reaches("_foreach_pow")
def _lists_of_powers():
    for shapes in (((3,), (2, 2)), ((),)):
        bases, exponents = ([make(*shape) for shape in shapes] for make in (positive, rand))
        yield aten._foreach_pow.List, bases, exponents
        yield aten._foreach_pow_.List, [x.clone() for x in bases], exponents


@reaches("nuclear_norm")
def _nuclear_norms():
    for n in (3, 2):
        yield aten.nuclear_norm.default, rand(n, 4), n == 2
        yield aten.nuclear_norm.dim, rand(2, n, 4), [1, 2], n == 2


@reaches("_reshape_alias")
def _aliases():
    yield aten._reshape_alias, rand(2, 3), [6], [1]


@reaches("_foreach_norm frobenius_norm norm_except_dim norm")
def _older_norms():
    for shape in ((2, 3), (3, 2, 2)):
        yield aten._foreach_norm.Scalar, [rand(*shape), rand(3)], 3
        yield aten.frobenius_norm.dim, rand(*shape), [0, 1]
        yield aten.norm_except_dim.default, rand(*shape), 2, 1
        yield aten.norm.Scalar, rand(*shape), 3
        yield aten.norm.ScalarOpt_dim, rand(*shape), 2, [1], True
        yield functools.partial(aten.norm.ScalarOpt_dtype, dtype=torch.float64), rand(*shape), 2
        in_double = functools.partial(aten.norm.ScalarOpt_dim_dtype, dtype=torch.float64)
        yield in_double, rand(*shape), 2, [0], False


@reaches("std std_mean")
def _deviations():
    for packet in aten.std, aten.std_mean:
        yield packet.default, rand(3, 4), False
        yield packet.dim, rand(3, 4), [1], True, True
