#include <ATen/ATen.h>
#include <ATen/functorch/VmapCopies.h>
#include <ATen/functorch/VmapShadows.h>
#include <ATen/native/Differentiation.h>

// See NOTE [ Copies that stand for views ]

namespace at::functorch::runs {
namespace {

thread_local int64_t runs_with_copies = 0;
// Set from a call's start until its writes have been passed on. Meanwhile that call, and the
// scatters and gathers for it, come to the front of the stack again for each outer level.
thread_local bool is_writing_through = false;

Memory present_memory(const Tensor& tensor) {
  return memory_of(shadow_or_self(tensor));
}

// The function was given a view of the copy, so it holds the copy while the storage has another
// user.
bool is_held(const Copy& copy) {
  const auto& inner = plain(copy.whole);
  return memory_of(inner) != copy.first_memory || present_memory(copy.whole) != copy.first_memory ||
      inner.storage().use_count() > copy.own_users;
}

// Forgets the copies that nobody holds whenever their number has doubled, which takes linear time.
void forget_unheld(Copies& copies) {
  if (copies.count < 2 * copies.held + 4) {
    return;
  }
  size_t entries = 0;
  for (auto entry = copies.by_memory.begin(); entry != copies.by_memory.end();) {
    auto& list = entry->second;
    const auto is_unheld = [](const auto& copy) { return !is_held(*copy); };
    list.erase(std::remove_if(list.begin(), list.end(), is_unheld), list.end());
    entries += list.size();
    entry = list.empty() ? copies.by_memory.erase(entry) : ++entry;
  }
  copies.count = copies.held = entries / 2;
}

// The function may change an index in place while it holds the copy, or before a backward pass.
Tensor snapshot(const Tensor& index) {
  const auto seen = shadow_or_self(index);
  Tensor values;
  {
    const Outside outside(1);
    values = plain(seen).clone();
  }
  // The runs have not seen this clone being made. What they have noted at its address is about a
  // freed storage, and could wrongly say that the riders already have the leader's values.
  for (Run* run : running()) {
    run->births.erase(memory_of(values));
  }
  return with_wrappers_of(seen, values, 0);
}

// A write through detach() or .data changes values and no history, so it is passed on in that way.
Tensor for_writing(const Tensor& tensor, bool has_history) {
  const auto seen = shadow_or_self(tensor);
  return has_history || !native::is_differentiated(seen)
      ? seen
      : with_wrappers_of(seen, plain(seen).variable_data(), 0);
}

// Brings all that stands for the tensor's memory up to date, except where the write has come from,
// and except the call's `later` targets, whose new values have yet to be passed on.
void pass_on(const Tensor& written, bool has_history, const Copy* from, ArrayRef<Tensor> later) {
  const auto value = [&](const Tensor& t) { return has_history ? t : t.detach(); };
  const auto is_later = [&](const Copy& copy) {
    return std::any_of(later.begin(), later.end(), [&](const Tensor& t) {
      return present_memory(t) == present_memory(copy.whole);
    });
  };
  for (Run* run : running()) {
    const auto found = run->copies.by_memory.find(present_memory(written));
    if (found == run->copies.by_memory.end()) {
      continue;
    }
    // The writes below may add shadows, which changes the table.
    for (const auto& copy : std::vector(found->second)) {
      if (copy.get() == from) {
        continue;
      }
      if (present_memory(copy->whole) == present_memory(written)) {
        TORCH_CHECK(
            !has_history || !may_overlap(copy->source),
            "vmap: cannot differentiate a write into x[i] if i is mapped and x is a view whose "
            "elements overlap, as after unfold or expand. Index with int(i), or write into "
            "a slice of the tensor that x is a view of.");
        for_writing(copy->source, has_history).index_put_(copy->indices, value(copy->whole));
        pass_on(copy->source, has_history, copy.get(), later);
      } else if (is_held(*copy) && !is_later(*copy)) {
        for_writing(copy->whole, has_history).copy_(value(copy->source).index(copy->indices));
        pass_on(copy->whole, has_history, copy.get(), later);
      }
    }
  }
}

} // namespace

bool may_overlap(const Tensor& tensor) {
  if (!is_strided(tensor)) {
    return false;
  }
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (const auto dim : c10::irange(tensor.dim())) {
    dims.emplace_back(tensor.stride(dim), tensor.size(dim));
  }
  std::sort(dims.begin(), dims.end());
  int64_t extent = 1;
  for (const auto& [stride, size] : dims) {
    if (size > 1 && stride < extent) {
      return tensor.numel() > 0;
    }
    extent += stride * (size - 1);
  }
  return false;
}

Tensor gather_as_view(Run& run, const Tensor& source, const Indices& indices) {
  auto copy = std::make_shared<Copy>();
  for (const std::optional<Tensor> index : indices) {
    copy->indices.push_back(index ? std::optional(snapshot(*index)) : std::nullopt);
  }
  copy->whole = source.index(copy->indices);
  if (!is_strided(copy->whole) || !is_strided(source)) {
    return copy->whole;
  }
  copy->source = source.alias();
  copy->first_memory = memory_of(copy->whole);
  copy->own_users = plain(copy->whole).storage().use_count();
  auto result = copy->whole.alias();
  auto& copies = run.copies;
  runs_with_copies += copies.by_memory.empty();
  copies.by_memory[copy->first_memory].push_back(copy);
  copies.by_memory[present_memory(copy->source)].push_back(copy);
  copies.count += 1;
  forget_unheld(copies);
  return result;
}

void drop_copies(Run& run) {
  runs_with_copies -= !run.copies.by_memory.empty();
  run.copies = {};
}

bool is_gathered_copy(const Tensor& tensor) {
  const Memory memory = present_memory(tensor);
  for (Run* run : running()) {
    const auto found = run->copies.by_memory.find(memory);
    if (found != run->copies.by_memory.end() &&
        present_memory(found->second.front()->whole) == memory) {
      return true;
    }
  }
  return false;
}

WriteThrough::WriteThrough(const OperatorHandle& op, const Stack* stack) {
  if (runs_with_copies == 0 || is_writing_through || op.hasTag(at::Tag::inplace_view)) {
    return;
  }
  const auto arguments = arguments_of(op, stack);
  for (const auto i : c10::irange(arguments.size())) {
    if (is_written(op.schema(), arguments, i)) {
      each_tensor(arguments[i], [&](const Tensor& t) { targets_.push_back(t); });
    }
  }
  is_writing_through = !targets_.empty();
}

WriteThrough::~WriteThrough() {
  is_writing_through &= targets_.empty();
}

void WriteThrough::finish() const {
  for (const auto i : c10::irange(targets_.size())) {
    const bool has_history = native::is_differentiated(shadow_or_self(targets_[i]));
    pass_on(targets_[i], has_history, nullptr, ArrayRef(targets_).slice(i + 1));
  }
}

} // namespace at::functorch::runs
