#include "ffi/dlpack.h"

#include <cstdint>
#include <string>

namespace jax_kernels {
namespace {

namespace nb = nanobind;

// The layouts that DLPack's ABI fixes. An unversioned capsule holds a struct that begins with a Tensor.
struct Tensor {
  void* data;
  int32_t device_type, device;
  int32_t rank;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Versioned {
  uint32_t major, minor;
  void *context, *deleter;
  uint64_t flags;
  Tensor tensor;
};

const Tensor& TensorIn(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor")) {
    return *static_cast<const Tensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
  }
  if (!PyCapsule_IsValid(capsule, "dltensor_versioned")) {
    throw nb::type_error("__dlpack__ must return a DLPack capsule that has not been consumed");
  }
  const auto& versioned = *static_cast<const Versioned*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (versioned.major != 1) {
    throw nb::value_error(("DLPack version " + std::to_string(versioned.major) + " is not supported").c_str());
  }
  return versioned.tensor;
}

nb::tuple Sizes(const int64_t* values, int32_t count) {
  nb::list list;
  for (int32_t i = 0; i < count; ++i) list.append(values[i]);
  return nb::tuple(list);
}

}  // namespace

nb::tuple ReadDlpack(nb::handle capsule) {
  const Tensor& t = TensorIn(capsule.ptr());
  nb::object strides = t.strides ? nb::object(Sizes(t.strides, t.rank)) : nb::none();
  return nb::make_tuple(reinterpret_cast<uintptr_t>(t.data) + t.byte_offset, Sizes(t.shape, t.rank), strides, t.code,
                        t.bits, t.lanes, t.device_type, t.device);
}

}  // namespace jax_kernels
