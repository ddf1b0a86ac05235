// Stands in for the series' call of HugePageAdvice.h, in c10's alloc_cpu.

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/HugePageAdvice.h>

#include <cstdlib>

namespace torch_batchrules {
namespace {

class Advising final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr block = stock_->allocate(bytes);
    c10::advise_huge_pages(block.get(), bytes);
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

void install_allocator() {
  // Whoever has set the variable, or an allocator, has made their choice.
  if (!std::getenv("THP_MEM_ALLOC_ENABLE") &&
      c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) {
    c10::SetCPUAllocator(new Advising());
  }
}

} // namespace torch_batchrules
