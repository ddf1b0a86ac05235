#pragma once

#include <torch/library.h>

// In the overlay, TORCH_LIBRARY_IMPL blocks do not run when the library is loaded, where an error
// would abort the process, but when the package asks. And a kernel that the running torch already
// has is kept, unless torch_batchrules/_overrides.py names it.

namespace torch_batchrules {

// Stands in for the torch::Library of a block.
class Registrar {
 public:
  explicit Registrar(c10::DispatchKey key);

  template <typename F>
  void impl(const char* name, F&& kernel) {
    add(name, torch::CppFunction(std::forward<F>(kernel)));
  }

 private:
  void add(const char* name, torch::CppFunction kernel);

  c10::DispatchKey key_;
  torch::Library library_;
};

bool defer(c10::DispatchKey key, void (*block)(Registrar&));

void install_allocator();
void install_forward_fallback();
void install_front_fallback();

// Generated.
void define_operators(torch::Library& m);

} // namespace torch_batchrules

#undef TORCH_LIBRARY_IMPL
#define TORCH_LIBRARY_IMPL(ns, key, m) BATCHRULES_BLOCK(key, m, C10_ANONYMOUS_VARIABLE(block))
#define BATCHRULES_BLOCK(key, m, name)                             \
  static void name(::torch_batchrules::Registrar&);                \
  static const bool C10_CONCATENATE(name, _deferred) =             \
      ::torch_batchrules::defer(::c10::DispatchKey::key, &(name)); \
  void name(::torch_batchrules::Registrar& m)
