if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(FATAL_ERROR "The overlay builds on x86-64 Linux only.")
endif()

# The copies of a kernel share weak symbols, of which the linker keeps the first it meets. So the
# portable copy comes first, and all of them after the other objects.
set(capabilities DEFAULT AVX2 AVX512)
set(flags_DEFAULT "")
set(flags_AVX2 -mavx2 -mfma -mf16c)
set(flags_AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma)
# These decide DispatchStub's layout, so every file must agree with libtorch on them.
add_compile_definitions(HAVE_AVX2_CPU_DEFINITION HAVE_AVX512_CPU_DEFINITION)
