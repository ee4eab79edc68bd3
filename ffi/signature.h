// Sums up a call's arguments as bytes, which are quick to hash and compare.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "ffi/dlpack.h"

namespace jax_kernels {

class Signer {
 public:
  // `tensors` are types with DLPack's exchange table. Objects of the `constants` types must never be freed.
  // `is_lazy(tensor)` tells whether a tensor's memory differs from its values.
  Signer(std::vector<nanobind::object> tensors, std::vector<nanobind::object> constants, nanobind::object is_lazy);

  // The signature, the tensors' addresses, and whether any requires a gradient. None if an argument has no
  // description.
  nanobind::object Sign(const nanobind::tuple& arguments) const;

 private:
  struct Signed;
  bool Describe(nanobind::handle argument, Signed& call) const;

  std::vector<nanobind::object> tensors_, constants_;
  nanobind::object is_lazy_, requires_grad_;
  dlpack::View view_;
};

}  // namespace jax_kernels
