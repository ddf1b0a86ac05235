# Adapts PyTorch's build to Debian's libraries, and shortens it, without patching it.
# build_patched.sh passes this file as CMAKE_PROJECT_Torch_INCLUDE.

# Debian 12's cpuinfo predates AMX. Without it PyTorch reports that the processor has none.
function(batchrules_allow_old_cpuinfo)
  include(CheckSymbolExists)
  set(CMAKE_REQUIRED_LIBRARIES cpuinfo)
  foreach(probe cpuinfo_has_x86_amx_tile cpuinfo_has_x86_amx_fp16)
    check_symbol_exists(${probe} cpuinfo.h BATCHRULES_HAVE_${probe})
    if(NOT BATCHRULES_HAVE_${probe})
      set_property(SOURCE "${Torch_SOURCE_DIR}/aten/src/ATen/cpu/Utils.cpp"
        TARGET_DIRECTORY torch_cpu APPEND PROPERTY COMPILE_OPTIONS "-D${probe}()=false")
    endif()
  endforeach()
endfunction()

# Moves some of torch_cpu's sources to an object library, which can have its own precompiled header.
function(batchrules_move_sources library)
  get_target_property(sources torch_cpu SOURCES)
  list(REMOVE_ITEM sources ${ARGN})
  set_property(TARGET torch_cpu PROPERTY SOURCES ${sources})

  add_library(${library} OBJECT ${ARGN})
  foreach(property INCLUDE_DIRECTORIES SYSTEM_INCLUDE_DIRECTORIES COMPILE_DEFINITIONS COMPILE_OPTIONS)
    set_property(TARGET ${library} PROPERTY ${property} "$<TARGET_PROPERTY:torch_cpu,${property}>")
  endforeach()
  get_target_property(libraries torch_cpu LINK_LIBRARIES)
  target_link_libraries(${library} PRIVATE ${libraries})
  target_compile_definitions(${library} PRIVATE torch_cpu_EXPORTS)
  set_target_properties(${library} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  add_dependencies(${library} generate-torch-sources ATEN_CPU_FILES_GEN_TARGET)
  target_sources(torch_cpu PRIVATE $<TARGET_OBJECTS:${library}>)
  foreach(source IN LISTS ARGN)
    foreach(property COMPILE_FLAGS COMPILE_OPTIONS COMPILE_DEFINITIONS INCLUDE_DIRECTORIES GENERATED)
      get_source_file_property(value "${source}" TARGET_DIRECTORY torch_cpu ${property})
      if(value)
        set_property(SOURCE "${source}" PROPERTY ${property} "${value}")
      endif()
    endforeach()
  endforeach()
endfunction()

# Most of a build is spent parsing headers. ATen's sources, the batch rules and torch/csrc each read
# different ones. ATen's own do not depend on the list of operators.
function(batchrules_precompile_headers)
  get_target_property(csrc torch_cpu SOURCES)
  set(rules ${csrc})
  list(FILTER csrc INCLUDE REGEX "/torch/csrc/.*\\.cpp$")
  list(FILTER rules INCLUDE REGEX "/ATen/functorch/BatchRules.*\\.cpp$")
  batchrules_move_sources(torch_csrc ${csrc})
  batchrules_move_sources(torch_stock_rules ${rules})
  target_precompile_headers(torch_stock_rules PRIVATE <ATen/functorch/BatchRulesHelper.h>)

  set(aten ATen/core/Tensor.h ATen/core/dispatch/Dispatcher.h ATen/TensorIterator.h torch/library.h)
  set(jit ATen/ATen.h torch/library.h torch/csrc/autograd/function.h torch/csrc/jit/api/module.h
    torch/csrc/jit/ir/ir.h)
  set(python ${jit} torch/csrc/jit/python/pybind_utils.h torch/csrc/utils/python_arg_parser.h)
  foreach(headers aten jit python)
    list(TRANSFORM ${headers} REPLACE "(.+)" "$<$<COMPILE_LANGUAGE:CXX>:<\\1$<ANGLE-R>>")
  endforeach()
  target_precompile_headers(torch_cpu PRIVATE ${aten})
  target_precompile_headers(torch_csrc PRIVATE ${jit})
  target_precompile_headers(torch_python PRIVATE ${python})
  # It specialises a template that the header has already instantiated.
  set_source_files_properties("${Torch_SOURCE_DIR}/torch/csrc/utils/object_ptr.cpp"
    TARGET_DIRECTORY torch_python PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
endfunction()

# What torch.compile and C++ extensions need, and upstream supplies only from its submodules.
function(batchrules_supply_system_libraries)
  if(USE_SYSTEM_SLEEF)
    find_file(BATCHRULES_SLEEF_HEADER sleef.h REQUIRED)
    install(FILES "${BATCHRULES_SLEEF_HEADER}" DESTINATION include)
    # Compiled kernels expect Sleef inside torch_cpu. What this library needs is loaded for all.
    set_property(TARGET torch_global_deps
      APPEND PROPERTY LINK_LIBRARIES -Wl,--no-as-needed "${SLEEF_LIBRARY}")
  endif()
  if(USE_SYSTEM_PYBIND11)
    install(DIRECTORY "${pybind11_INCLUDE_DIR}/pybind11" DESTINATION include)
  endif()
endfunction()

function(batchrules_adapt_targets)
  batchrules_supply_system_libraries()
  if(USE_SYSTEM_CPUINFO)
    batchrules_allow_old_cpuinfo()
  endif()
  if(NOT EXISTS "${Torch_SOURCE_DIR}/third_party/cpuinfo/CMakeLists.txt")
    # A tree with submodules has sources for which the headers were not chosen.
    batchrules_precompile_headers()
  endif()
endfunction()

# With -fopenmp, Clang analyses every function for calls to the OpenMP runtime that it could merge.
# PyTorch has next to none, and on some generated files that pass takes four fifths of the time.
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:SHELL:-mllvm -openmp-opt-disable>")
endif()
cmake_language(DEFER CALL batchrules_adapt_targets)
