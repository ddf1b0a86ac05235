#include <ATen/ATen.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/functorch/VmapShadows.h>
#include <ATen/native/Differentiation.h>
#include <c10/util/ScopeExit.h>

// See NOTE [ Shadows ]

namespace at::functorch::runs {
namespace {

thread_local int64_t runs_with_shadows = 0;

// About what a shadow costs beyond its elements.
constexpr size_t kOverheadBytes = 1024;

constexpr const char* kIsLocked =
    "vmap: this tensor was made inside vmap, and then given a value for each sample, so it has no "
    "one value to read or to keep. Return it from the mapped function instead.";

// A view of the shadow must have its history, whatever the modes of the call that first needs it.
struct WithDerivatives {
  AutoGradMode reverse{true};
  c10::AutoFwGradMode forward{true};
};

// A tensor's place in a shadow, in elements, with the samples as its first dimension.
struct Place {
  Place(const Tensor& tensor, const Shadow& shadow, int64_t samples) {
    const auto period = std::max<int64_t>(shadow.period / tensor.element_size(), 1);
    const auto spread = [&](int64_t step) { return step + step / period * period * (samples - 1); };
    sizes = {samples};
    strides = {period};
    for (const auto dim : c10::irange(tensor.dim())) {
      sizes.push_back(tensor.size(dim));
      strides.push_back(spread(tensor.stride(dim)));
    }
    offset = samples ? spread(tensor.storage_offset()) : 0;
  }

  bool is_that_of(const Tensor& view) const {
    return view.sizes() == sizes && view.strides() == strides && view.storage_offset() == offset;
  }

  DimVector sizes, strides;
  int64_t offset;
};

// The number of bytes from the start of the storage to the end of the tensor.
int64_t bytes_reached(const Tensor& tensor) {
  int64_t last = tensor.storage_offset();
  for (const auto dim : c10::irange(tensor.dim())) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  return tensor.numel() ? (last + 1) * tensor.element_size() : 0;
}

// Flips the lazy conjugation and negation of `view` where those of `model` differ from its own.
Tensor with_bits_of(const Tensor& model, Tensor view) {
  view = view.is_conj() != model.is_conj() ? view.conj() : view;
  return view.is_neg() != model.is_neg() ? view._neg_view() : view;
}

// The base of a tensor's family of views, at the innermost level that has autograd.
Tensor base_of(const Tensor& tensor) {
  if (const auto* batched = maybeGetBatchedImpl(tensor)) {
    return base_of(batched->value());
  }
  if (isDeadTensorWrapper(tensor)) {
    return base_of(unwrapIfDead(tensor));
  }
  return tensor.is_view() ? Tensor(tensor._base()) : tensor;
}

// Returns how many bytes of the original are repeated for all samples before the next ones follow.
// That is usually the whole storage. If an outer vmap maps the base, the storage has a piece for
// each outer sample, and each piece is repeated by itself. Otherwise a view of the shadow would
// span all outer samples, and the backward of as_strided allocates all that its view spans.
int64_t period_of(const Tensor& base) {
  const auto whole = static_cast<int64_t>(plain(base).storage().nbytes());
  const auto sample = base.numel() * base.element_size();
  return sample > 0 && bytes_reached(base) == sample && whole % sample == 0 ? sample : whole;
}

Tensor copies_of_storage(const Tensor& inner, int64_t period, int64_t samples) {
  const Outside outside(1);
  auto raw = inner.detach();
  raw = raw.is_conj() ? raw.conj() : raw;
  raw = raw.is_neg() ? raw._neg_view() : raw;
  const auto length = period / raw.element_size();
  const auto pieces = period ? static_cast<int64_t>(raw.storage().nbytes()) / period : 0;
  return raw.as_strided({pieces, samples, length}, {length, 0, 1}, 0)
      .clone(MemoryFormat::Contiguous)
      .flatten();
}

// Returns the twin of a base, on the given memory and with no history yet.
Tensor twin_on(const Tensor& memory, const Tensor& base, const Shadow& shadow, int64_t samples) {
  const auto& inner = plain(base);
  const Place place(inner, shadow, samples);
  Tensor twin;
  {
    const Outside outside(1);
    twin = memory.dtype() == inner.dtype() ? memory : memory.view(inner.scalar_type());
    twin = with_bits_of(inner, twin.as_strided(place.sizes, place.strides, place.offset)).detach();
  }
  return with_wrappers_of(base, twin, 1);
}

// Returns a twin for a base that is first used after the write, as `h` is after h.detach().add_(x).
// twin.copy_(base) gives the twin the base's history, but would read the locked original and
// overwrite the shadow. So for that one call both tensors are pointed at scratch memory.
Tensor late_twin(const Tensor& base, const Shadow& shadow, int64_t samples) {
  const auto scratch = [&](size_t bytes) {
    const Outside outside(1);
    const auto size = shadow.memory.element_size();
    const auto count = (static_cast<int64_t>(bytes) + size - 1) / size;
    return at::zeros({count}, shadow.memory.options());
  };
  auto* original = plain(base).unsafeGetTensorImpl();
  const auto locked = original->storage();
  const auto twin = twin_on(scratch(shadow.memory.nbytes()), base, shadow, samples);
  original->set_storage_keep_dtype(scratch(locked.nbytes()).storage());
  const auto restore = c10::make_scope_exit([&] { original->set_storage_keep_dtype(locked); });
  twin.copy_(base);
  plain(twin).unsafeGetTensorImpl()->set_storage_keep_dtype(shadow.memory.storage());
  return twin;
}

// Keeps a new twin. It takes over the base's version counter, so that autograd still notices a
// write into a tensor that it has saved.
Tensor adopt(Shadow& shadow, const Tensor& base, const Tensor& twin) {
  if (!plain(base).is_inference() && !plain(twin).is_inference()) {
    plain(twin).unsafeGetTensorImpl()->set_version_counter(
        plain(base).unsafeGetTensorImpl()->version_counter());
  }
  return shadow.twins[base.unsafeGetTensorImpl()] = twin;
}

Tensor twin_of(const Tensor& base, Shadow& shadow, int64_t samples) {
  if (const auto found = shadow.twins.find(base.unsafeGetTensorImpl());
      found != shadow.twins.end()) {
    return found->second;
  }
  // The base may not have been used since an outer vmap gave it a shadow of its own.
  shadow_or_self(base);
  return adopt(
      shadow, base,
      native::is_differentiated(base) ? late_twin(base, shadow, samples)
                                      : twin_on(shadow.memory, base, shadow, samples));
}

// For use outside the shadow's level: the same view of the shadow, with the samples first.
Tensor view_of_shadow(const Tensor& tensor, Shadow& shadow, int64_t samples) {
  if (const auto* batched = maybeGetBatchedImpl(tensor)) {
    const auto view = view_of_shadow(batched->value(), shadow, samples);
    return makeBatched(view, batched->bdim() + 1, batched->level());
  }
  if (isDeadTensorWrapper(tensor)) {
    return view_of_shadow(unwrapIfDead(tensor), shadow, samples);
  }
  TORCH_CHECK(
      bytes_reached(plain(tensor)) * samples <= static_cast<int64_t>(shadow.memory.nbytes()),
      "vmap: a tensor cannot grow after it has been given a value for each sample");
  auto twin = twin_of(base_of(tensor), shadow, samples);
  Place place(tensor, shadow, samples);
  if (twin.is_complex() && !tensor.is_complex()) {
    twin = at::view_as_real(twin.is_conj() ? twin.conj() : twin);
  } else if (tensor.is_complex() && !twin.is_complex()) {
    for (auto& stride : place.strides) {
      stride *= 2;
    }
    place.sizes.push_back(2);
    place.strides.push_back(1);
    const auto pairs = twin.as_strided(place.sizes, place.strides, 2 * place.offset);
    return with_bits_of(tensor, at::view_as_complex(pairs));
  }
  return with_bits_of(
      tensor,
      place.is_that_of(twin) ? twin : twin.as_strided(place.sizes, place.strides, place.offset));
}

int64_t samples_of(const Run& run) {
  return getDynamicLayerStack()[run.level - 1].batchSize().guard_int(__FILE__, __LINE__);
}

Tensor on_shadow(const Tensor& tensor, const Run& run, Shadow& shadow) {
  const auto* batched = maybeGetBatchedImpl(tensor);
  const auto* wrapper = maybeGetTensorWrapper(tensor);
  if ((batched && batched->level() > run.level) ||
      (wrapper && wrapper->level().value_or(kVmapNumLevels) > run.level)) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast)
    auto& value = const_cast<Tensor&>(batched ? batched->value() : wrapper->value());
    value = on_shadow(value, run, shadow);
    return tensor;
  }
  const auto samples = samples_of(run);
  Tensor view;
  {
    const Outside outside(run.level);
    const WithDerivatives modes;
    view = view_of_shadow(tensor, shadow, samples);
  }
  return makeBatched(view, 0, run.level);
}

void detach_twin(const Tensor& tensor) {
  for (Run* run : running()) {
    if (const auto found = run->shadows.find(memory_of(tensor)); found != run->shadows.end()) {
      auto& twin = found->second.twins.at(base_of(tensor).unsafeGetTensorImpl());
      const Outside outside(run->level);
      twin = twin.detach();
    }
  }
}

// Frees the shadows of dead tensors whenever the total has doubled, which takes linear time.
void free_dead_shadows(Run& run) {
  if (run.shadow_bytes < 2 * run.live_shadow_bytes) {
    return;
  }
  for (auto entry = run.shadows.begin(); entry != run.shadows.end();) {
    if (entry->second.original.expired()) {
      run.shadow_bytes -= entry->second.memory.nbytes() + kOverheadBytes;
      entry = run.shadows.erase(entry);
    } else {
      ++entry;
    }
  }
  run.live_shadow_bytes = run.shadow_bytes;
}

// Each run must treat the shadow's memory as it does the original's, also an inner one that has
// handed this call on.
void inherit_births(Memory original, Memory shadow) {
  for (Run& run : runs_of_this_thread()) {
    run.births.erase(shadow);
    if (const auto found = run.births.find(original); found != run.births.end()) {
      const auto birth = found->second;
      run.births[shadow] = {birth.number, birth.epoch, /*is_alike=*/false};
    }
    auto& copies = run.copies.by_memory;
    if (const auto found = copies.find(original); found != copies.end()) {
      auto list = std::move(found->second);
      copies.erase(found);
      copies[shadow] = std::move(list);
    }
  }
}

} // namespace

bool are_shadows_in_use() {
  return runs_with_shadows > 0;
}

void add_shadow(Run& run, const Tensor& tensor) {
  const Tensor inner = plain(tensor);
  // A storage that cannot be resized is shared with NumPy, which would not see the shadow.
  if (!is_strided(inner) || inner.unsafeGetTensorImpl()->has_symbolic_sizes_strides() ||
      !inner.storage().resizable() || run.shadows.count(memory_of(inner))) {
    return;
  }
  const bool is_first = run.shadows.empty();
  // Only a vmap that Python runs looks up the shadows of its results.
  if (is_first && tell("shadow", run.level, {}).empty()) {
    return;
  }
  const auto base = base_of(tensor);
  shadow_or_self(base);
  const auto samples = samples_of(run), period = period_of(base);
  Shadow shadow{
      inner.storage().getWeakStorageImpl(),
      copies_of_storage(plain(base), period, samples),
      period,
      {}};
  inherit_births(memory_of(inner), memory_of(shadow.memory));
  {
    const Outside outside(run.level);
    const WithDerivatives modes;
    const auto twin = twin_on(shadow.memory, base, shadow, samples);
    adopt(shadow, base, native::is_differentiated(base) ? twin.copy_(base) : twin);
  }
  if (!inner.storage().device().is_meta()) {
    inner.storage().unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
        kIsLocked);
  }
  run.shadow_bytes += shadow.memory.nbytes() + kOverheadBytes;
  run.shadows.emplace(memory_of(inner), std::move(shadow));
  runs_with_shadows += is_first;
  free_dead_shadows(run);
}

void drop_shadows(Run& run) {
  runs_with_shadows -= !run.shadows.empty();
  run.shadows.clear();
}

Tensor shadow_or_self(const Tensor& tensor) {
  const Memory memory = memory_of(tensor);
  for (Run* run : running()) {
    if (const auto found = run->shadows.find(memory); found != run->shadows.end()) {
      // The shadow may have a shadow at another level.
      return shadow_or_self(on_shadow(tensor, *run, found->second));
    }
  }
  return tensor;
}

bool use_shadows(const OperatorHandle& op, Stack* stack, std::vector<Tensor>& originals) {
  const auto count = op.schema().arguments().size();
  bool changes_original = false;
  for (const auto i : c10::irange(count)) {
    replace_tensors(torch::jit::peek(*stack, i, count), [&](const Tensor& tensor) {
      const auto seen = shadow_or_self(tensor);
      if (seen.is_same(tensor)) {
        return tensor;
      }
      if (i > 0 || !op.hasTag(at::Tag::inplace_view)) {
        originals.push_back(tensor);
        return seen;
      }
      if (op.schema().name() == "aten::detach_") {
        detach_twin(tensor);
      }
      changes_original = true;
      return tensor;
    });
  }
  return changes_original;
}

void show_requires_grad(const Tensor& original) {
  const auto base = base_of(original);
  if (!base.requires_grad() && base_of(shadow_or_self(original)).requires_grad()) {
    base.unsafeGetTensorImpl()->set_requires_grad(true);
  }
}

} // namespace at::functorch::runs
