// Sums up a call's arguments as bytes, which are quick to hash and compare.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "ffi/dlpack.h"

namespace jax_kernels {

class Signer {
 public:
  // `tensors` are types with DLPack's exchange table. Objects of the `constants` types must never be freed.
  // `numbers` are subclasses of int and float whose values are passed at run time.
  // `is_lazy(tensor)` tells whether a tensor's memory differs from its values.
  Signer(std::vector<nanobind::object> tensors, std::vector<nanobind::object> constants,
         std::vector<nanobind::object> numbers, nanobind::object is_lazy);

  // The signature, the tensors' addresses with the numbers' bits among them, and whether any tensor requires a
  // gradient. None if an argument has no description. Integers, floats, strings and tuples of those have one.
  nanobind::object Sign(const nanobind::tuple& arguments) const;

 private:
  struct Signed;
  bool Describe(nanobind::handle argument, Signed& call) const;

  std::vector<nanobind::object> tensors_, constants_, numbers_;
  nanobind::object is_lazy_, requires_grad_;
  dlpack::View view_;
};

}  // namespace jax_kernels
