# The instruction sets for which the CPU kernels are compiled. The definitions decide the signatures
# of DispatchStub, so every file must agree with libtorch on them.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  # The copies of a kernel share weak symbols, of which the linker keeps the first it meets. So the
  # portable copy comes first, and all of them after the other objects.
  set(capabilities DEFAULT AVX2 AVX512)
  set(flags_AVX2 -mavx2 -mfma -mf16c)
  set(flags_AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma)
  add_compile_definitions(HAVE_AVX2_CPU_DEFINITION HAVE_AVX512_CPU_DEFINITION)
elseif(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  # ATen's default vectors are NEON's there.
  set(capabilities DEFAULT)
  set(flags_DEFAULT -include "${CMAKE_CURRENT_LIST_DIR}/only_neon.h")
  add_compile_definitions(HAVE_SVE_CPU_DEFINITION HAVE_SVE256_CPU_DEFINITION HAVE_ARM_BF16_CPU_DEFINITION)
else()
  message(FATAL_ERROR "The overlay builds on Linux only, for x86-64 or aarch64.")
endif()
