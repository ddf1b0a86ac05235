"""PyTorch's own samples for every operator that has a rule of ours. Add a new rule's name here."""

import pytest
import torch

from opinfo_checks import check_mapped, database, functions, modes_of, samples, subsets

FAMILIES = {
    "attention": "scaled_dot_product_attention",
    "embedding": "embedding embedding_bag",
    "losses": "ctc_loss gaussian_nll_loss kl_div margin_ranking_loss multi_margin_loss "
    "multilabel_margin_loss soft_margin_loss triplet_margin_loss",
    "layers": "bilinear glu rrelu _batch_norm_with_update",
    "resampling": "fractional_max_pool2d grid_sample max_unpool1d "
    "max_unpool2d max_unpool3d max_unpool2d.grad interpolate.nearest-exact",
    "distances": "cdist pdist",
    "indexing": "index_add index_copy index_fill index_reduce.amax index_reduce.amin "
    "index_reduce.mean index_reduce.prod masked_fill masked_scatter nonzero_static put "
    "repeat_interleave scatter scatter_add scatter_reduce.amax scatter_reduce.mean "
    "scatter_reduce.prod scatter_reduce.sum slice_scatter take unfold",
    "histograms": "bincount histc histogram histogramdd",
    "statistics": "count_nonzero cov corrcoef cummax cummin isclose isin nanquantile quantile "
    "renorm searchsorted _segment_reduce.lengths _segment_reduce.offsets",
    "pointwise": "conj_physical fill special.airy_ai special.log_ndtr "
    "special.chebyshev_polynomial_t special.chebyshev_polynomial_u special.chebyshev_polynomial_v "
    "special.chebyshev_polynomial_w special.hermite_polynomial_h special.hermite_polynomial_he "
    "special.laguerre_polynomial_l special.legendre_polynomial_p "
    "special.shifted_chebyshev_polynomial_t special.shifted_chebyshev_polynomial_u "
    "special.shifted_chebyshev_polynomial_v special.shifted_chebyshev_polynomial_w",
    "scaled products": "addbmm addmm addmv baddbmm",
    "in place": "addcdiv addcmul addr clamp cumprod cumsum eq float_power "
    "floor_divide fmod ge gt heaviside hypot igamma igammac ldexp le lerp lt ne nextafter pow "
    "polygamma.polygamma_n_1 remainder square xlogy",
    "shapes": "_chunk_cat chalf column_stack diagflat permute_copy roll squeeze_copy t_copy "
    "transpose_copy tril triu unbind_copy unsqueeze_copy",
    "memory formats": "clone double float full_like ones_like to zeros_like",
    "spectral": "fft.ihfft2 fft.ihfftn istft stft",
}
NAMES = [name for names in FAMILIES.values() for name in names.split()]
# Their integers cannot be reordered and stay valid, or then decide the shape of the result.
FIXED_INTEGERS = {"ctc_loss", "embedding_bag", "_segment_reduce.offsets"}


def mapped_subsets(call, mode, count):
    chosen = subsets(count)
    # An argument that all samples share cannot be updated from one that they do not.
    if mode == "in-place":
        return [s for s in chosen if 0 in s]
    # These update a tensor in place, and with it a tangent that may be shared.
    if mode == "jvp" and call.op.name.endswith(("quantile", "gaussian_nll_loss")):
        return chosen[-1:]
    if call.op.name == "_batch_norm_with_update":
        return chosen[-1:]
    if call.sample.kwargs.get("max_norm") is not None:
        return [s for s in chosen if 0 in s]
    return chosen


def is_random(call):
    given = call.sample.kwargs
    if "fractional" in call.op.name:
        return given.get("_random_samples") is None
    return bool(given.get("dropout_p") or ("rrelu" in call.op.name and given.get("training")))


@pytest.fixture(autouse=True)
def one_thread():
    """Where an index repeats, eager's own result can depend on how threads race."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", ["float", "integer", "complex"])
def test_every_subset_of_mapped_arguments(name, kind):
    if name not in database():
        pytest.skip("this release has no samples for it")
    op = database()[name]
    wanted = {
        "float": (torch.float64, torch.float32),
        "integer": (torch.int64,),
        "complex": (torch.complex128,),
    }[kind]
    dtype = next((d for d in wanted if d in op.supported_dtypes("cpu")), None)
    if dtype is None:
        pytest.skip(f"it takes no {kind}")
    calls = samples(op, dtype, 4 if kind == "float" else 2, lambda c: not is_random(c))
    if not calls and "fractional" in name:
        pytest.skip("this release's samples are all random")
    assert calls
    for call in calls:
        for mode in modes_of(call):
            tested, oracle, tensors = functions(call, mode)
            for mapped in mapped_subsets(call, mode, len(tensors)):
                check_mapped(
                    tested, oracle, tensors, mapped, vary_integers=name not in FIXED_INTEGERS
                )
