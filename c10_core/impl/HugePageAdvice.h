#pragma once

#include <c10/macros/Export.h>

#include <cstddef>

// malloc maps large blocks afresh every time, and faulting one in 4 KiB at a time can take longer
// than computing its contents.

namespace c10 {

// While one lives, the large blocks that this thread allocates ask for huge pages. It is for code
// that fills its blocks at once.
struct C10_API HugePageAdviceGuard {
  HugePageAdviceGuard();
  HugePageAdviceGuard(const HugePageAdviceGuard&) = delete;
  HugePageAdviceGuard& operator=(const HugePageAdviceGuard&) = delete;
  ~HugePageAdviceGuard();
};

// For the allocator to call on a new block. It does nothing if THP_MEM_ALLOC_ENABLE is set.
C10_API void advise_huge_pages(void* data, size_t nbytes);

} // namespace c10
