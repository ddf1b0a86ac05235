"""What the gate does not compare, and where we differ from stock on purpose."""

import re
from fnmatch import fnmatch
from typing import NamedTuple

import torch
from torch.torch_version import TorchVersion

from helpers.stock_torch import IS_WHEEL

from .calls import Call
from .probes import Grade

#: No CPU kernel, so no sample. test/rnn and test/devices run most of them on stand-ins.
NEED_A_GPU = {
    "_cudnn_rnn_backward",
    *(
        f"_scaled_dot_product_{kernel}_attention{part}"
        for kernel in ("cudnn", "efficient", "flash")
        for part in ("", "_backward")
    ),
    "_thnn_fused_gru_cell",
    "_thnn_fused_gru_cell_backward",
    "_thnn_fused_lstm_cell",
    "_thnn_fused_lstm_cell_backward",
    "_thnn_fused_lstm_cell_backward_impl",
    "_use_cudnn_ctc_loss",
    "_use_cudnn_ctc_loss.Tensor",
    "_use_miopen_ctc_loss",
    "_use_miopen_ctc_loss.Tensor",
    "cudnn_batch_norm",
    "cudnn_batch_norm_backward",
    "cudnn_grid_sampler",
    "miopen_batch_norm",
    "miopen_batch_norm_backward",
}

#: A probe cannot pass a CSR tensor through a transform, nor make a dual outside a jvp. These are
#: tested in test/transforms/handlers/test_sparse.py and test/transforms/api/test_jacobians.py.
CANNOT_BE_PROBED = {
    "_make_dual",
    "col_indices",
    "crow_indices",
    "sparse_compressed_tensor.comp_plain_value",
    "sparse_compressed_tensor.comp_plain_value_size",
    "to_sparse_csr",
}

#: For these we only apply vmap's `randomness`, and random results cannot be compared with a loop.
#: test/operators/test_hidden_draws.py tests both kernels that they share.
ONLY_RANDOMNESS = {
    "_cudnn_attention_forward", "_cudnn_rnn", "_efficient_attention_forward",
    "_flash_attention_forward", "_flash_attention_forward.quantized", "_fused_dropout", "_lstm_mps",
    "_scaled_dot_product_attention_math_for_mps", "_scaled_dot_product_flash_attention.quantized",
    "_scaled_dot_product_fused_attention_overrideable", "_triton_scaled_dot_attention",
    "bernoulli.Tensor", "cauchy", "exponential", "geometric", "log_normal", "miopen_rnn",
    "normal_functional", "rand_like.generator", "randint_like.Tensor",
    "randint_like.Tensor_generator", "randint_like.generator", "randint_like.low_generator_dtype",
    "randn_like.generator", "random", "random.from", "random.to", "rrelu_with_noise_functional",
    "native_dropout", "uniform",
}  # fmt: skip

#: The results that are a workspace for the backward, of no fixed content.
WORKSPACES = {
    "_batch_norm_impl_index": (1, 2, 3),
    "_ctc_loss": (1,),
    "_embedding_bag": (1, 2, 3),
    "_embedding_bag_forward_only": (1, 2, 3),
    "embedding_bag": (1, 2, 3),
}

#: These read one triangle of a Hermitian matrix, and only a Hermitian tangent keeps it so.
OF_HERMITIAN_MATRICES = {
    "_linalg_eigh",
    "cholesky",
    "linalg_cholesky_ex",
    "linalg_eigh",
    "linalg_eigvalsh",
}


def specified(call: Call, results):
    packet = call.name.partition(".")[0]
    if packet == "empty_like":
        return tuple(y.zero_() for y in results)
    return tuple(y for k, y in enumerate(results) if k not in WORKSPACES.get(packet, ()))


class Scope(NamedTuple):
    """The builds on which a row is needed."""

    #: Whether the row excuses anything on this build.
    applies: bool
    #: Whether the row must excuse something on this build, or else fail the gate.
    must_fire: bool = False


_RELEASE = TorchVersion(torch.__version__.partition("+")[0].partition(".dev")[0])

#: The samples differ from release to release, so the rows are held to those of one.
EVERYWHERE = Scope(True, must_fire=_RELEASE == "2.13.0" and not IS_WHEEL)
#: Whether the row fires depends on the processor, through rounding, oneDNN or uninitialised memory.
BY_PROCESSOR = Scope(True)
BEFORE_2_13 = Scope(_RELEASE < "2.13")
#: A wheel's compiler translates stock's own code otherwise than its stock pin's did.
ON_THE_WHEEL = Scope(IS_WHEEL)


class Calls(NamedTuple):
    """Selects probes."""

    #: Names or shell patterns, with spaces between them.
    operators: str
    #: A regular expression, searched for in the probe as the gate prints it.
    pattern: str = ""

    def has_operator(self, name):
        return any(fnmatch(name, glob) for glob in self.operators.split())

    def has(self, probe):
        return self.has_operator(probe.call.name) and bool(re.search(self.pattern, str(probe)))


class Difference(NamedTuple):
    calls: Calls
    #: A regular expression, which must match the start of what the gate says is wrong.
    detail: str
    reason: str
    scope: Scope = EVERYWHERE

    def excuses(self, fault):
        """No row excuses a crash, or a non-finite value that reaches another sample."""
        return (
            self.scope.applies
            and fault.grade < Grade.LEAKS
            and self.calls.has(fault.probe)
            and bool(re.match(self.detail, fault.detail))
        )


_NON_FINITE = r"; (rows of )?(nan|-?inf) in "
_EXTREME = r"; \w+ (\+|from) "
_WRONG_NUMBER = r"result \d has "
_ACCEPTS = "accepts what eager refuses with RuntimeError: "
_DETS = "_linalg_det det linalg_det"
_RECURRENT = "gru* lstm* rnn_* _rnn_scan"

_OF_EAGER = [
    Difference(
        Calls(
            f"_embedding_bag embedding_bag* *_norm_backward gelu_backward logaddexp logaddexp2 "
            f"logcumsumexp special_i1 {_DETS}",
            "^eager",
        ),
        "gradients with create_graph differ from stock's in the last bits",
        "Stock's graph has wrong derivatives, or none. Ours is another, and rounds otherwise.",
    ),
    Difference(
        Calls(f"logcumsumexp {_DETS}", f"^eager{_EXTREME}"),
        "gradients with create_graph have",
        "Our graph is another than stock's, and extreme values magnify its other rounding.",
    ),
    Difference(
        Calls(_DETS, "^eager; autocast;"),
        "gradients with create_graph have",
        "Our graph is another than stock's, and autocast lowers other products in it.",
        BEFORE_2_13,
    ),
    Difference(
        Calls(_DETS, r"^eager; (A|self) \+ -1e\+10"),
        "gradients.* in the last bits",
        "The offset rounds the matrix to a singular one, where stock's formula is not ours.",
        BEFORE_2_13,
    ),
    Difference(
        Calls("block_diag", "^eager; empty"),
        "gradients.* have",
        "Stock's backward forgets that an empty vector takes up a row.",
    ),
    Difference(
        Calls("sinc sinc_", "^eager; self from 1e-30"),
        "gradients.* in the last bits",
        "Near zero stock's gradient cancels, and ours is a series.",
    ),
    Difference(
        Calls("*batch_norm* instance_norm layer_norm _weight_norm_interface", r"^eager; \w+ \+ "),
        "(values|gradients.*) have",
        "The offset cancels, and what is left depends on which products are fused with a sum.",
        ON_THE_WHEEL,
    ),
    Difference(
        Calls("dist", "^eager; 0-d .* among float32"),
        r"gradients.* have (\S+) at .*, not \1$",
        "The gradient is a double, but its sum was rounded in float32, in another order.",
        ON_THE_WHEEL,
    ),
]

_OF_VALUES = [
    Difference(
        Calls(
            "_pack_padded_sequence argwhere bincount masked_select nonzero nonzero_numpy one_hot "
            "tensor_split.tensor_indices_or_sections unique_consecutive unique_dim* where",
            "over 0 samples",
        ),
        r"gives (\S+)\[0, .*, not \1\[0, ",
        "With no sample there is nothing to take a data-dependent length from. Stock raises.",
    ),
    Difference(
        Calls("addbmm_", r"over 0 samples: addbmm_\(self=\w+\[1?\],"),
        r"gives \S+\[0(, 1)?\], not",
        "Eager's kernel resizes such a target, which an empty vmap does not see. Stock raises.",
        BEFORE_2_13,
    ),
    Difference(
        Calls("_batch_norm_impl_index", r"^vmap; input \+ -1e\+10"),
        _WRONG_NUMBER,
        "The offset cancels, and what is left depends on which products are fused with a sum.",
        ON_THE_WHEEL,
    ),
    Difference(
        Calls("_cdist_forward", r"^\S*(forward ad|jvp).*among float32.*\[0, "),
        "gives ",
        "With no point the kernel does not check dtypes, and the empty tangent has the wider one.",
    ),
    Difference(
        Calls("_ctc_loss* ctc_loss*", r"^(forward ad|jvp|jvp\(vjp\)|double backward);"),
        _WRONG_NUMBER + r".*\(stock raises",
        "Forward mode is the transpose of stock's backward, which assumes a log_softmax before it.",
    ),
    Difference(
        Calls("multi_margin_loss multilabel_margin_loss*", "^vmap; empty"),
        _WRONG_NUMBER + r".*, not -(5.31401e\+303|1.69474e\+38)",
        "Stock reduces an empty batch to uninitialised memory.",
    ),
    Difference(
        Calls("logcumsumexp", "^vjp precision; self from"),
        "has a relative error",
        "The reference is stock's backward, which loses the gradient beside a large offset.",
    ),
    Difference(
        Calls("cholesky_inverse", r"^jvp precision; self \+"),
        "has a relative error",
        "Stock's formula is wrong in general, and less sensitive for this nearly singular factor.",
        BY_PROCESSOR,
    ),
    Difference(
        Calls("*det", r"^(jvp|vjp) precision; (A|self) \+ 1e\+06"),
        "has a relative error",
        "The offset leaves a condition number near 1 / epsilon, where neither error means much.",
        BY_PROCESSOR,
    ),
    Difference(
        Calls("linalg_matrix_rank", r"^vmap; self \+ 1e\+06"),
        _WRONG_NUMBER,
        "The offset leaves singular values that are rounding errors, on either side of the bound.",
        BY_PROCESSOR,
    ),
    Difference(
        Calls("_linalg_small_lu", r"; 0.0 in A;.*A=float64\[1, 1\]"),
        _WRONG_NUMBER + "nan at",
        "The derivative of LU factors divides by the pivots, as that of stock's lu_factor does.",
        BEFORE_2_13,
    ),
]

# These concern only the sample that holds the non-finite value. See Difference.excuses.
_OF_NON_FINITE_SAMPLES = [
    Difference(
        Calls(
            "_linalg_small_lu linalg_solve* cumprod cumprod_ conv_tbc_backward *pdist* "
            "grid_sampler_?d _scaled_dot_product_flash_attention_for_cpu",
            _NON_FINITE,
        ),
        r"(result \d has|gradients with create_graph have) nan at",
        "A result that is itself not finite spreads NaN further through its own sample.",
    ),
    Difference(
        Calls("linalg_lstsq", f"{_NON_FINITE}b; mapped b"),
        f"{_WRONG_NUMBER}|{_ACCEPTS}false INTERNAL ASSERT",
        "For such a column LAPACK gives up or spoils the others. Samples that share A must not.",
    ),
    Difference(
        Calls("special_*_polynomial_*", "^(eager|vmap); (rows of )?nan in x"),
        f"values (differ|have)|{_WRONG_NUMBER}",
        "Stock's kernels return an uninitialised variable for NaN.",
        BY_PROCESSOR,
    ),
    Difference(
        Calls("segment_reduce", rf"^(eager|vjp\(vmap\)){_NON_FINITE}data.*reduce='(max|min)'"),
        r"(result 0 has|gradients with create_graph have) -[\d.]+ at",
        "Stock's kernel shares a gradient among ties only if it is positive.",
    ),
]

_OF_ERRORS = [
    Difference(
        Calls("ctc_loss*", "vjp|jvp"),
        "raises RuntimeError: ctc_loss: torch.func cannot differentiate scores",
        "For scores that are not log-probabilities, stock's backward is not the derivative.",
    ),
    Difference(
        Calls("_pack_padded_sequence_backward _pad_packed_sequence", r"mapped \S*batch_sizes"),
        "raises .* cannot be mapped over",
        "Lengths decide shapes. Stock's fallback accepts mapped ones only if all samples agree.",
    ),
    Difference(
        Calls("embedding_bag*", r"; -?\d+ in offsets"),
        "raises RuntimeError: offsets.* but eager IndexError",
        "The kernel trusts its offsets, so the rule checks them and does not ask it.",
    ),
    Difference(
        Calls("ctc_loss*", r"; (rows of )?\S+ in log_probs;.*differentiated"),
        "raises .*cannot differentiate scores that are not log-probabilities",
        "The backward is wrong for such scores, so a transform refuses them.",
    ),
    Difference(
        Calls("lstm*", "; narrower hx"),
        "raises RuntimeError: Input and hidden tensors are not the same dtype",
        "Eager's composite promotes a narrower cell state. The scans need one floating type.",
    ),
    Difference(
        Calls("_rnn_scan", "; autocast;"),
        "raises .*but got a Strided c10::BFloat16",
        "The layers switch autocast off for it. A formula cannot, between two transforms.",
        BEFORE_2_13,
    ),
    Difference(
        Calls("kl_div", "; sparse "),
        r".*add\(sparse, dense\) is not supported",
        "C++ leaves open which term is computed first, and sparse + dense works in one order only.",
        ON_THE_WHEEL,
    ),
    Difference(
        Calls(
            "cosine_embedding_loss hypot pairwise_distance rms_norm slice_scatter",
            r"^(vmap\(vjp\)|jvp\(vmap\)); sparse .*sparse_csr",
        ),
        f"raises NotImplementedError.*, but eager |{_ACCEPTS}(unsupported tensor|sparse_mask)",
        "A transform converts a CSR operand to COO, for which eager lacks other kernels.",
        BEFORE_2_13,
    ),
    Difference(
        Calls(_RECURRENT, r"^vmap\(vjp\); sparse params"),
        r"raises RuntimeError: permute\(sparse_coo\)",
        "Under vmap a recurrent layer takes no sparse operand. docs/limits.md says so.",
        BEFORE_2_13,
    ),
    Difference(
        Calls("_grouped_mm", "; non-contiguous;"),
        _ACCEPTS + "Invalid strides",
        "The rule copies its operands into the layout that the kernel wants.",
    ),
    Difference(
        Calls("view*.dtype", "; non-contiguous;"),
        _ACCEPTS + r".*stride\(-1\) must be 1",
        "The gate stacks the samples anew, and so in a layout that can be viewed.",
        BEFORE_2_13,
    ),
    Difference(
        Calls("addmm_ lstm_cell", "; sparse (mat2|w_ih)"),
        _ACCEPTS + "addmm_sparse_dense",
        "Eager lacks a kernel for this product with a sparse matrix.",
    ),
    Difference(
        Calls("segment_reduce", "; empty;"),
        _ACCEPTS + r"min\(\): Expected reduction dim",
        "Eager's check of the lengths fails when there are none.",
    ),
    Difference(
        Calls(
            "_dirichlet_grad _standard_gamma_grad _embedding_bag_per_sample_weights_backward "
            "glu_jvp native_layer_norm_backward",
            "16 among float32",
        ),
        _ACCEPTS + "(Found dtype|expected scalar type)",
        "Only formulas call these. Their kernels lack a mixed precision that their rules have.",
    ),
    Difference(
        Calls("lstm*", "; autocast;"),
        _ACCEPTS + "could not create a primitive",
        "On some processors oneDNN has no LSTM in a half type.",
        BY_PROCESSOR,
    ),
]

_OF_REFUSED_DERIVATIVES = [
    Difference(
        Calls(
            "_chunk_cat _conj_copy copy view_as_complex_copy "
            "_embedding_bag_backward _embedding_bag_forward_only "
            "_embedding_bag_per_sample_weights_backward _weight_norm_interface_backward "
            "embedding_renorm_ glu_jvp glu_backward_jvp mish_backward",
            "^refusal",
        ),
        "takes the true derivative",
        "These are parts of other operators and their formulas, whose higher derivatives need it.",
    ),
    Difference(
        Calls("mkldnn_rnn_layer_backward", "^refusal"),
        "takes a derivative that eager refuses",
        "Its rule runs the layer's backward on the scans, which have every derivative. oneDNN has "
        "no float64 in which the gate could take differences.",
    ),
    Difference(
        Calls("detach_copy", "^refusal"),
        "takes a derivative that eager refuses",
        "It stands for detach in a functional graph, and under vmap its derivative is zero too.",
    ),
    Difference(
        Calls(
            "linalg_pinv.rcond_tensor nll_loss*_forward", "^refusal.*differentiated (rcond|weight)"
        ),
        "takes the true derivative",
        "vmap expands them into stock's own parts, which have this derivative.",
    ),
]

_SHARED = r"^shared memory of "
_OF_MEMORY = [
    Difference(
        Calls(_RECURRENT, _SHARED + r"backward\(vmap\);.*mapped \S*(params|[wb]_[ih][hr])"),
        r"holds [0-4]\.\d copies",
        "With weights for each sample, a backward pass outside vmap holds each one's gradient of "
        "the shared weights and sequence. docs/limits.md says so.",
    ),
    Difference(
        Calls(_RECURRENT, _SHARED + r".*; mapped (hx|h0|c0);.*large (input|w_ih):"),
        r"holds [0-5]\.\d copies",
        "If only the state is mapped, the sequence is copied for each. docs/limits.md says so. "
        "A wide w_ih comes with as wide a sequence.",
    ),
    Difference(
        Calls("_rnn_scan", _SHARED + r"vmap.*mapped \S*[wb]_.*large (input|w_ih): \S+=\w+\[[2-9],"),
        r"holds [0-5]\.\d copies",
        "An inner vmap has given it several sequences. They are copied for each sample of an outer "
        "one that maps the weights. docs/limits.md says so. A wide w_ih has as wide a sequence.",
        BEFORE_2_13,
    ),
    Difference(
        Calls("grid_sampler_?d", _SHARED + r"vmap\(vjp\);.*differentiated grid; large input"),
        r"holds 1\.\d copies.*\(stock RuntimeError",
        "Stock's rule copies a shared image. In older releases it then raises for the grid alone.",
        BEFORE_2_13,
    ),
    Difference(
        Calls("_cdist_gradient", _SHARED + r"(backward\(vmap\)|vmap\(vjp\));.*large x[12]:"),
        "holds ",
        "In a second derivative each sample has its own differences to the shared points.",
    ),
    Difference(
        Calls("cov", _SHARED + r".*mapped \S*weights.*large self:"),
        "holds ",
        "With weights of its own, each sample has its own deviations from the mean.",
    ),
    Difference(
        Calls("binary_cross_entropy_with_logits", _SHARED + r".*; mapped weight;"),
        r"holds 1\.\d copies",
        "Each sample has its own weighted losses, as on stock, whose larger temporaries hide that.",
    ),
    Difference(
        Calls("index_reduce", _SHARED + r".*large (source|index):"),
        "holds ",
        "Each sample has its own terms and partial products, of the source's size.",
    ),
    Difference(
        Calls("rrelu_ rrelu_with_noise*", "^memory in place"),
        r"allocates .*\(stock RuntimeError",
        "The slopes are drawn as a tensor, so that vmap's randomness applies. Stock raises.",
    ),
    Difference(
        Calls("index_put_", r"^memory in place.*mapped \S*indices.*indices=\[bool"),
        r"allocates 1\.\d copies.*\(stock RuntimeError",
        "A mapped mask has another number of places in each sample, so it selects. Stock raises.",
    ),
]

DELIBERATE = [
    *_OF_EAGER,
    *_OF_VALUES,
    *_OF_NON_FINITE_SAMPLES,
    *_OF_ERRORS,
    *_OF_REFUSED_DERIVATIVES,
    *_OF_MEMORY,
]

#: On these calls stock's kernels write out of bounds. So stock is not asked, our build must be
#: right or raise, and the process that has answered one answers nothing else.
UNSAFE = [
    # The kernel assumes one bag or more.
    Calls("embedding_bag*", r"; empty.*offsets=int64\[0\]"),
    # With border or reflection padding, the bilinear backward makes an index of a NaN.
    Calls("grid_sampler_2d*", _NON_FINITE + r"grid.*interpolation_mode=0, padding_mode=[12]"),
    # The kernel counts the storage offset of a sample twice.
    Calls("add_.* sub*_.*", "; sparse other; mapped"),
]


def is_deliberate(fault):
    return any(row.excuses(fault) for row in DELIBERATE)


def is_unsafe(probe):
    return any(calls.has(probe) for calls in UNSAFE)
