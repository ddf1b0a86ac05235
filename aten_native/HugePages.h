#pragma once

#include <ATen/core/TensorBase.h>

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace at::native {

// For a new CPU tensor that is about to be written in full. malloc maps large blocks afresh every
// time, and faulting them in 4 KiB at a time can take longer than computing their contents.
inline void prefer_huge_pages([[maybe_unused]] const TensorBase& t) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  const auto address = reinterpret_cast<uintptr_t>(t.const_data_ptr());
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + t.nbytes()) / kHugePage * kHugePage;
  if (begin < end) {
    // Only advice: nothing depends on whether it is taken.
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
#endif
}

} // namespace at::native
