#include "registry.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/RNNCellPass.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <list>
#include <string>
#include <vector>

#include "differences.h"
#include "entry_points.h"

namespace torch_batchrules {
namespace {

using c10::DispatchKey;
using releases::runtime_key;

struct State {
  std::vector<std::pair<DispatchKey, void (*)(Registrar&)>> blocks;
  std::optional<torch::Library> operators;
  std::list<Registrar> registrars;
  std::string overrides;
  std::string report;
};

// Never destroyed: the kernels stay registered until the process ends.
State& state() {
  static auto* instance = new State();
  return *instance;
}

bool has_kernel(const c10::OperatorHandle& op, DispatchKey key) {
  if (runtime_key(key) == DispatchKey::FuncTorchBatched) {
    return op.hasKernelForDispatchKey(DispatchKey::FuncTorchBatched) ||
        op.hasKernelForDispatchKey(DispatchKey::FuncTorchBatchedDecomposition);
  }
  return op.hasKernelForDispatchKey(key);
}

// The dispatcher warns about overrides. Ours are deliberate, and listed in the report.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

} // namespace

Registrar::Registrar(DispatchKey key)
    : key_(key), library_(torch::Library::IMPL, "aten", runtime_key(key), __FILE__, __LINE__) {}

void Registrar::add(const char* name, torch::CppFunction kernel) {
  const auto op =
      c10::Dispatcher::singleton().findSchema(torch::jit::parseName(std::string("aten::") + name));
  const auto line = c10::str(key_, " ", name, "\n");
  if (!op) {
    state().report += "absent " + line;
    return;
  }
  const bool taken = has_kernel(*op, key_);
  if (taken && state().overrides.find("\n" + line) == std::string::npos) {
    state().report += "stock " + line;
    return;
  }
  library_.impl(name, std::move(kernel));
  state().report += (taken ? "replaced " : "added ") + line;
}

bool defer(DispatchKey key, void (*block)(Registrar&)) {
  state().blocks.emplace_back(key, block);
  return true;
}

} // namespace torch_batchrules

extern "C" C10_EXPORT int torch_batchrules_has_cuda_kernels() {
  return at::native::rnn_cell_pass_stub.is_device_supported(c10::kCUDA);
}

extern "C" C10_EXPORT const char* torch_batchrules_activate(const char* overrides) {
  using namespace torch_batchrules;
  State& s = state();
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard handler(&silence);
  // Otherwise our overrides would use up the one warning that the dispatcher gives per process.
  const c10::WarningUtils::WarnAlways always(true);
  try {
    s.overrides = c10::str("\n", overrides, "\n");
    s.report.clear();
    define_operators(
        s.operators.emplace(torch::Library::FRAGMENT, "aten", std::nullopt, __FILE__, __LINE__));
    for (const auto& [key, block] : s.blocks) {
      block(s.registrars.emplace_back(key));
    }
    install_allocator();
    install_forward_fallback();
    install_front_fallback();
  } catch (const std::exception& error) {
    s.registrars.clear();
    s.operators.reset();
    s.report = c10::str("error ", error.what());
  }
  return s.report.c_str();
}
