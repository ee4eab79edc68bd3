// Sums up a call's arguments as bytes, several times faster than Python can.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <vector>

#include "ffi/dlpack.h"

namespace jax_kernels {

class Signer {
 public:
  // `tensors` are types with DLPack's exchange table. Objects of the `constants` types must never be freed.
  // `is_lazy(tensor)` tells whether a tensor's memory differs from its values.
  Signer(std::vector<nanobind::object> tensors, std::vector<nanobind::object> constants, nanobind::object is_lazy);

  // The signature and the tensors' addresses, or None if an argument has no description.
  nanobind::object Sign(const nanobind::tuple& arguments) const;

 private:
  bool Describe(nanobind::handle argument, std::string& signature, nanobind::list& addresses) const;

  std::vector<nanobind::object> tensors_, constants_;
  nanobind::object is_lazy_;
  dlpack::View view_;
};

}  // namespace jax_kernels
