#include "ffi/dlpack.h"

#include <string>

namespace jax_kernels::dlpack {
namespace {

namespace nb = nanobind;

// The layouts that DLPack's ABI fixes. An unversioned capsule holds a struct that begins with a Tensor.
struct Versioned {
  uint32_t major, minor;
  void *context, *deleter;
  uint64_t flags;
  Tensor tensor;
};

struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void *allocate, *export_tensor, *import_tensor;
  View view;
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

nb::tuple Read(nb::handle capsule) {
  const Tensor& t = TensorIn(capsule.ptr());
  nb::object strides = t.strides ? nb::object(Sizes(t.strides, t.rank)) : nb::none();
  return nb::make_tuple(t.address(), Sizes(t.shape, t.rank), strides, t.code, t.bits, t.lanes, t.device_type, t.device);
}

View ViewOf(nb::handle type) {
  nb::object capsule = type.attr("__dlpack_c_exchange_api__");
  const auto* table = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!table) throw nb::python_error();
  while (table && table->major != 1) table = table->older;
  if (!table || !table->view) throw nb::type_error("the tensor type offers no views in version 1 of DLPack");
  return table->view;
}

}  // namespace jax_kernels::dlpack
