# Sets WITH_CUDA, if torch has CUDA and an nvcc of the same major release works.
if(NOT TORCH_CUDA_VERSION)
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # The driver compiles the first for older GPUs, and the last for newer ones.
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90)
endif()
string(REGEX MATCH "^[0-9]+" wanted "${TORCH_CUDA_VERSION}")
# pip's nvcc looks for the runtime in lib64, and pip puts it in lib. CMake's probe links it.
string(JOIN ":" libraries $ENV{LIBRARY_PATH} "${TORCH_ROOT}/../nvidia/cu${wanted}/lib")
set(ENV{LIBRARY_PATH} "${libraries}")
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(WARNING "No working nvcc: on a GPU, recurrent layers will run on tensor operations.")
  # So that the next build looks again.
  unset(CMAKE_CUDA_COMPILER CACHE)
  return()
endif()

enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION MATCHES "^${wanted}[.]")
  set(WITH_CUDA ON)
else()
  message(WARNING "nvcc is ${CMAKE_CUDA_COMPILER_VERSION}, but torch is for CUDA "
    "${TORCH_CUDA_VERSION}: on a GPU, recurrent layers will run on tensor operations.")
endif()
