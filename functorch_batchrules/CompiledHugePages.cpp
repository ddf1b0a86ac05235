#include <c10/core/impl/HugePageAdvice.h>
#include <torch/library.h>

#include <deque>

// A compiled transform makes the tensors that the eager one does, with no transform running.

namespace at::functorch {
namespace {

void advise_huge_pages(bool begins) {
  thread_local std::deque<c10::HugePageAdviceGuard> guards;
  if (begins) {
    guards.emplace_back();
  } else if (!guards.empty()) {
    guards.pop_back();
  }
}

} // namespace

TORCH_LIBRARY_FRAGMENT(_vmap, m) {
  m.def("advise_huge_pages(bool begins) -> ()", advise_huge_pages);
}

} // namespace at::functorch
