#include <c10/core/impl/HugePageAdvice.h>
#include <c10/util/env.h>

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace c10 {

static thread_local int guards = 0;

HugePageAdviceGuard::HugePageAdviceGuard() {
  ++guards;
}

HugePageAdviceGuard::~HugePageAdviceGuard() {
  --guards;
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t nbytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  static const bool user_has_chosen = utils::has_env("THP_MEM_ALLOC_ENABLE");
  if (nbytes >= 2 * kHugePage && guards > 0 && !user_has_chosen) {
    const auto address = reinterpret_cast<uintptr_t>(data);
    const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
    const uintptr_t end = (address + nbytes) / kHugePage * kHugePage;
    // Only advice: nothing depends on whether it is taken.
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
#endif
}

} // namespace c10
