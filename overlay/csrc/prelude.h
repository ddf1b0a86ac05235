#pragma once

// Precompiled, and included ahead of every source but the kernels. It supplies what PyTorch's own
// build would have generated, so that the sources need no #ifdef for the overlay.

#include <ATen/ATen.h>
#include <ATen/NativeFunctions.h>
#include <ATen/functorch/BatchRulesHelper.h>

#include "operators.h"
#include "plumbing.h"
#include "registry.h"
