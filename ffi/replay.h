// Launches on buffers of their own, which are allocated anew for each run.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <vector>

#include "ffi/dlpack.h"
#include "ffi/kernel.h"

namespace jax_kernels {

class Replay {
 public:
  // The steps' buffers are numbered: the inputs, and then the allocations.
  Replay(std::vector<Step> steps, std::vector<nanobind::tuple> allocations, nanobind::handle tensor_type);

  // Calls `allocate(*allocation)` for each, and returns those tensors once the steps are enqueued.
  nanobind::list Run(nanobind::handle allocate, uintptr_t stream, const nanobind::list& inputs) const;

 private:
  std::vector<Step> steps_;
  std::vector<nanobind::tuple> allocations_;
  dlpack::View view_;
};

}  // namespace jax_kernels
