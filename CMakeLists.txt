# The overlay: the series' sources, compiled against an installed stock torch.
cmake_minimum_required(VERSION 3.20)
project(torch_batchrules CXX)

set(releases overlay/torch_batchrules/_releases)
include(${releases}/platform.cmake)
find_package(Python REQUIRED COMPONENTS Interpreter)
find_program(CCACHE ccache)
if(CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(KERNEL_LAUNCHER "${CCACHE}")
endif()

file(GLOB sources CONFIGURE_DEPENDS
  aten_native/*.cpp derivatives/*.cpp functorch_batchrules/*.cpp
  c10_core/impl/*.cpp overlay/csrc/*.cpp ${releases}/*.cpp)
file(GLOB kernels CONFIGURE_DEPENDS aten_native/cpu/*.cpp)
file(GLOB_RECURSE headers CONFIGURE_DEPENDS aten_native/*.h derivatives/*.h functorch_batchrules/*.h)

# Stages the headers under their upstream paths, runs torchgen, and describes the installed torch.
set(generated "${PROJECT_BINARY_DIR}/generated")
set(codegen "${PROJECT_SOURCE_DIR}/overlay/build_support/codegen.py")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  "${codegen}" overlay/build_support/nodes.py overlay/build_support/stand_ins.py
  ${releases}/__init__.py ${releases}/derivatives.yaml
  aten_native/native_functions.yaml derivatives/derivatives.yaml overlay/csrc/derivatives.yaml)
execute_process(COMMAND "${Python_EXECUTABLE}" "${codegen}" "${generated}" COMMAND_ERROR_IS_FATAL ANY)
include("${generated}/torch.cmake")
install(FILES "${generated}/built_for.json" DESTINATION torch_batchrules)
if(TORCH_IS_PATCHED)
  return()
endif()

# Before any target, since each takes its CUDA architectures when it is made.
include(${releases}/cuda.cmake)

set(CMAKE_CXX_STANDARD ${TORCH_CXX_STANDARD})
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories("${generated}/include" "${generated}" overlay/csrc ${releases})
include_directories(SYSTEM "${TORCH_ROOT}/include")
add_compile_definitions(NDEBUG _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fopenmp>)

add_library(batchrules SHARED ${sources} "${generated}/operators.cpp" "${generated}/autograd.cpp")
target_precompile_headers(batchrules PRIVATE overlay/csrc/prelude.h)
# These files only call other operators; their time goes into the compiler, not into running.
target_compile_options(batchrules PRIVATE -O1)

foreach(capability IN LISTS capabilities)
  add_library(kernels_${capability} OBJECT ${kernels})
  set_target_properties(kernels_${capability} PROPERTIES CXX_COMPILER_LAUNCHER "${KERNEL_LAUNCHER}")
  target_compile_definitions(kernels_${capability}
    PRIVATE CPU_CAPABILITY=${capability} CPU_CAPABILITY_${capability})
  target_compile_options(kernels_${capability} PRIVATE -O2 ${flags_${capability}})
  add_dependencies(batchrules kernels_${capability})
  target_link_libraries(batchrules PRIVATE $<TARGET_OBJECTS:kernels_${capability}>)
endforeach()

if(WITH_CUDA)
  file(GLOB cuda_kernels CONFIGURE_DEPENDS aten_native/cuda/*.cu)
  add_library(kernels_CUDA OBJECT ${cuda_kernels})
  set_target_properties(kernels_CUDA
    PROPERTIES CUDA_STANDARD ${TORCH_CXX_STANDARD} CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(kernels_CUDA PRIVATE -O2 --expt-relaxed-constexpr)
  target_link_libraries(batchrules PRIVATE kernels_CUDA "${TORCH_ROOT}/lib/libc10_cuda.so")
endif()

target_link_libraries(batchrules PRIVATE "${TORCH_ROOT}/lib/libtorch_cpu.so" "${TORCH_ROOT}/lib/libc10.so")
# The kernels must share torch's own OpenMP runtime, or they would not see its thread count.
target_link_libraries(batchrules PRIVATE "${TORCH_OPENMP}")
target_link_options(batchrules PRIVATE -Wl,-z,defs)

# The extension module, the only part that depends on the version of Python. It finds the library
# beside itself, and torch's libraries among those that `import torch` has loaded.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
Python_add_library(_C MODULE WITH_SOABI overlay/csrc/python/diversion.cpp overlay/csrc/python/module.cpp)
set_target_properties(_C PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN")
target_compile_options(_C PRIVATE -O2)
target_link_libraries(_C PRIVATE
  batchrules "${TORCH_ROOT}/lib/libtorch_python.so" "${TORCH_ROOT}/lib/libc10.so")

install(TARGETS batchrules _C LIBRARY DESTINATION torch_batchrules)
