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
} python;

enum Kind { kWithKeywords, kWithoutArguments, kSetter };

struct Slot {
  Kind kind;
  Function stock;
  void* handler;
};

constexpr size_t kSlots = 32;
std::array<Slot, kSlots> slots;

void* run(const Slot& slot, void* self, void* second, void* third) {
  if (!c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) {
    return slot.stock(self, second, third);
  }
  if (slot.kind == kWithKeywords) {
    void* bound = python.bind(slot.handler, self);
    void* result = bound ? python.call(bound, second, third) : nullptr;
    python.release(bound);
    return result;
  }
  void* result =
      python.call_with(slot.handler, self, slot.kind == kSetter ? second : nullptr, nullptr);
  if (slot.kind == kSetter) {
    python.release(result);
    // A setter returns an int, in the same register.
    return reinterpret_cast<void*>(intptr_t{result ? 0 : -1});
  }
  return result;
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
