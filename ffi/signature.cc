#include "ffi/signature.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <utility>

namespace jax_kernels {
namespace {

namespace nb = nanobind;

// The most that any kernel asks of a pointer.
constexpr uintptr_t kAlignment = 16;  // MAX_ALIGNMENT in runtime/launch.py

bool IsAmong(nb::handle type, const std::vector<nb::object>& types) {
  return std::any_of(types.begin(), types.end(), [&](nb::handle other) { return other.is(type); });
}

int64_t Bits(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

template <typename... Values>
void Append(std::string& signature, Values... values) {
  (signature.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
}

}  // namespace

struct Signer::Signed {
  std::string signature;
  nb::list addresses;
  bool requires_grad = false;
};

Signer::Signer(std::vector<nb::object> tensors, std::vector<nb::object> constants, std::vector<nb::object> numbers,
               nb::object is_lazy)
    : tensors_(std::move(tensors)),
      constants_(std::move(constants)),
      numbers_(std::move(numbers)),
      is_lazy_(std::move(is_lazy)),
      requires_grad_(nb::steal(PyUnicode_InternFromString("requires_grad"))),
      view_(dlpack::ViewOf(tensors_.at(0))) {}

// Each description begins with its kind and holds its own length, so different calls never share a signature.
bool Signer::Describe(nb::handle argument, Signed& call) const {
  auto& [signature, addresses, requires_grad] = call;
  nb::handle type = argument.type();
  if (IsAmong(type, constants_)) {
    Append(signature, 'c', argument.ptr());
  } else if (IsAmong(type, tensors_)) {
    dlpack::Tensor t;
    if (view_(argument.ptr(), &t) || (t.device_type != dlpack::kCpu && t.device_type != dlpack::kCuda)) return false;
    if (nb::cast<bool>(is_lazy_(argument))) return false;
    Append(signature, 't', t.device_type, t.device, t.code, t.bits, t.lanes, t.address() % kAlignment, t.rank);
    for (int32_t i = 0; i < t.rank; ++i) Append(signature, t.shape[i], t.strides[i]);
    addresses.append(t.address());
    requires_grad = requires_grad || nb::cast<bool>(argument.attr(requires_grad_));
  } else if (IsAmong(type, numbers_)) {
    Append(signature, 'n', type.ptr());
    addresses.append(PyFloat_Check(argument.ptr()) ? Bits(nb::cast<float>(argument)) : nb::cast<int64_t>(argument));
  } else if (PyLong_CheckExact(argument.ptr())) {
    int overflow = 0;
    Append(signature, 'i', PyLong_AsLongLongAndOverflow(argument.ptr(), &overflow));
    return !overflow;
  } else if (PyFloat_CheckExact(argument.ptr())) {
    Append(signature, 'f', PyFloat_AsDouble(argument.ptr()));
  } else if (nb::isinstance<nb::tuple>(argument)) {
    const size_t buffers = addresses.size();
    Append(signature, 'u', type.ptr(), nb::len(argument));
    for (nb::handle item : nb::borrow<nb::tuple>(argument)) {
      if (!Describe(item, call)) return false;
    }
    return addresses.size() == buffers;  // A replay finds its buffers only among the arguments themselves.
  } else {
    Py_ssize_t size = 0;
    const char* text = PyUnicode_CheckExact(argument.ptr()) ? PyUnicode_AsUTF8AndSize(argument.ptr(), &size) : nullptr;
    if (!text) return false;
    Append(signature, 's', size);
    signature.append(text, size);
  }
  return true;
}

nb::object Signer::Sign(const nb::tuple& arguments) const {
  Signed call;
  call.signature.reserve(512);
  for (nb::handle argument : arguments) {
    if (Describe(argument, call)) continue;
    PyErr_Clear();  // The caller's own checks say what is wrong with the argument, if anything is.
    return nb::none();
  }
  return nb::make_tuple(nb::bytes(call.signature.data(), call.signature.size()), call.addresses, call.requires_grad);
}

}  // namespace jax_kernels
