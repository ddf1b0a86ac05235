#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

// NOTE [ CSR matrices under grad and jvp ]
// A TensorWrapper copies the strides of its tensor, and a CSR or CSC matrix has none. So grad and
// jvp must never be given one, nor get one as a result:
//
// - A call whose tensors all come from outside the transforms runs outside them too.
// - In any other call, a CSR operand is replaced by the coalesced COO matrix with its entries.
// - A CSR matrix that is made from a transform's tensors is such a COO matrix, and answers
//   crow_indices() and col_indices(). Its values() are in the order of the CSR matrix's.
//
// The values of a CSC matrix have another order, so a COO matrix stands for one only in a product.

namespace at::functorch {

// Prepares a call at the front of the transform stack. Returns true if it has run the call.
bool ran_with_compressed_matrix(const c10::OperatorHandle& op, torch::jit::Stack* stack);

} // namespace at::functorch
