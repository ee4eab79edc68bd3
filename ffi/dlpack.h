#pragma once

#include <nanobind/nanobind.h>

namespace jax_kernels {

// Reads a DLPack capsule, versioned or not, without consuming it: its producer still frees the tensor.
// Returns (pointer, shape, strides or None, type code, bits, lanes, device type, device number).
nanobind::tuple ReadDlpack(nanobind::handle capsule);

}  // namespace jax_kernels
