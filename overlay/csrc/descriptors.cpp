// For torch_batchrules/_in_place.py: C functions to stand in a method or an attribute of Tensor.
// Under a transform they call Python, and else the function that they stand in for.

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <array>

namespace {

// All pointers are to Python objects, but for a closure, which is only passed on.
using Function = void* (*)(void*, void*, void*);

struct Python {
  void* (*bind)(void* function, void* self);
  void* (*call)(void* function, void* args, void* kwargs);
  void* (*call_with)(void* function, ...);
  void (*release)(void* object);
  int (*is_instance)(void* object, void* type);
  intptr_t (*tuple_size)(void* tuple);
  void* (*tuple_item)(void* tuple, intptr_t position);
  void *tuple_type, *tensor_type, *not_implemented;
} python;

enum Kind { kWithKeywords, kWithoutArguments, kSetter, kGetItem, kSetItem };

struct Slot {
  Kind kind;
  Function stock;
  void* handler;
};

constexpr size_t kSlots = 32;
std::array<Slot, kSlots> slots;

// A function that sets returns an int, in the same register.
void* as_status(void* result) {
  python.release(result);
  return reinterpret_cast<void*>(intptr_t{result ? 0 : -1});
}

bool has_tensor(void* index) {
  if (python.is_instance(index, python.tuple_type) > 0) {
    for (intptr_t i = 0; i < python.tuple_size(index); ++i) {
      if (python.is_instance(python.tuple_item(index, i), python.tensor_type) > 0) {
        return true;
      }
    }
  }
  return python.is_instance(index, python.tensor_type) > 0;
}

// Indexing is frequent, so its handler sees only an index with a tensor, and may decline that.
void* run_indexing(const Slot& slot, void* self, void* index, void* value) {
  const bool sets = slot.kind == kSetItem;
  if (has_tensor(index) && (value || !sets)) {
    void* result = python.call_with(slot.handler, self, index, sets ? value : nullptr, nullptr);
    if (result != python.not_implemented) {
      return sets ? as_status(result) : result;
    }
    python.release(result);
  }
  return slot.stock(self, index, value);
}

void* run(const Slot& slot, void* self, void* second, void* third) {
  if (!c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) {
    return slot.stock(self, second, third);
  }
  if (slot.kind == kGetItem || slot.kind == kSetItem) {
    return run_indexing(slot, self, second, third);
  }
  if (slot.kind == kWithKeywords) {
    void* bound = python.bind(slot.handler, self);
    void* result = bound ? python.call(bound, second, third) : nullptr;
    python.release(bound);
    return result;
  }
  void* result =
      python.call_with(slot.handler, self, slot.kind == kSetter ? second : nullptr, nullptr);
  return slot.kind == kSetter ? as_status(result) : result;
}

template <size_t... kIndex>
constexpr std::array<Function, kSlots> entries(std::index_sequence<kIndex...>) {
  return {[](void* a, void* b, void* c) { return run(slots[kIndex], a, b, c); }...};
}

} // namespace

// Null if no slot is left. The caller keeps `handler` alive.
extern "C" C10_EXPORT Function
torch_batchrules_stand_in(const Python* functions, Kind kind, Function stock, void* handler) {
  static size_t used = 0;
  if (used == kSlots) {
    return nullptr;
  }
  python = *functions;
  slots[used] = {kind, stock, handler};
  return entries(std::make_index_sequence<kSlots>())[used++];
}
