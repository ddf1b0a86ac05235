// Stands in for the series' edit to c10's alloc_cpu: large CPU blocks that a transform
// allocates ask for huge pages.

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <cstdlib>

namespace torch_batchrules {
namespace {

constexpr uintptr_t kHugePage = uintptr_t{2} << 20;

thread_local int transforms_running = 0;

class Advising final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr block = stock_->allocate(bytes);
    if (bytes >= 2 * kHugePage && transforms_running > 0) {
      const auto address = reinterpret_cast<uintptr_t>(block.get());
      const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
      const uintptr_t end = (address + bytes) / kHugePage * kHugePage;
      madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
    }
    return block;
  }
  c10::DeleterFnPtr raw_deleter() const override {
    return stock_->raw_deleter();
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    stock_->copy_data(to, from, bytes);
  }

 private:
  c10::Allocator* stock_ = c10::GetDefaultCPUAllocator();
};

} // namespace

void advise_huge_pages() {
  // Whoever has set the variable, or an allocator, has made their choice.
  if (!std::getenv("THP_MEM_ALLOC_ENABLE") &&
      c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) {
    c10::SetCPUAllocator(new Advising());
  }
}

} // namespace torch_batchrules

// Called with 1 as a transform begins on this thread, and with -1 as it ends.
extern "C" C10_EXPORT void torch_batchrules_count_transform(int change) {
  torch_batchrules::transforms_running += change;
}
