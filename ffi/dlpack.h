#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

namespace jax_kernels::dlpack {

constexpr int32_t kCpu = 1, kCuda = 2;

// In the layout that DLPack's ABI fixes.
struct Tensor {
  void* data;
  int32_t device_type, device;
  int32_t rank;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data) + byte_offset; }
};

// Reads a capsule, versioned or not, without consuming it: its producer still frees the tensor.
// Returns (pointer, shape, strides or None, type code, bits, lanes, device type, device number).
nanobind::tuple Read(nanobind::handle capsule);

// Describes a Python tensor without exporting it; `strides` is never null. Returns nonzero, with a Python error
// set, if it cannot.
using View = int (*)(void* object, Tensor* out);

// From a tensor type's `__dlpack_c_exchange_api__`.
View ViewOf(nanobind::handle type);

}  // namespace jax_kernels::dlpack
