#include "ffi/replay.h"

#include <utility>

namespace jax_kernels {

namespace nb = nanobind;

Replay::Replay(std::vector<Step> steps, std::vector<nb::tuple> allocations, nb::handle tensor_type)
    : steps_(std::move(steps)), allocations_(std::move(allocations)), view_(dlpack::ViewOf(tensor_type)) {}

nb::list Replay::Run(nb::handle allocate, uintptr_t stream, const nb::list& inputs) const {
  std::vector<int64_t> addresses;
  addresses.reserve(inputs.size() + allocations_.size());
  for (nb::handle address : inputs) addresses.push_back(nb::cast<int64_t>(address));
  nb::list tensors;
  for (const nb::tuple& allocation : allocations_) {
    nb::object tensor = nb::steal(PyObject_CallObject(allocate.ptr(), allocation.ptr()));
    dlpack::Tensor described;
    if (!tensor || view_(tensor.ptr(), &described)) throw nb::python_error();
    addresses.push_back(described.address());
    tensors.append(tensor);
  }
  LaunchAll(steps_, reinterpret_cast<void*>(stream), addresses);
  return tensors;
}

}  // namespace jax_kernels
