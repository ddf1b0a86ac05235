#pragma once

#include <ATen/native/DispatchStub.h>

// libtorch asks each stub for an SVE kernel too. The NEON one serves.

#undef REGISTER_DISPATCH
#define REGISTER_DISPATCH REGISTER_ALL_CPU_DISPATCH
#undef ALSO_REGISTER_AVX512_DISPATCH
#define ALSO_REGISTER_AVX512_DISPATCH REGISTER_ALL_CPU_DISPATCH
