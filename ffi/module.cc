// The extension module, jax_kernels._ffi. jax_kernels/_ffi.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ffi/device_guard.h"
#include "ffi/dlpack.h"
#include "ffi/handler.h"
#include "ffi/kernel.h"
#include "ffi/libraries.h"
#include "ffi/replay.h"
#include "ffi/signature.h"

namespace nb = nanobind;
using namespace jax_kernels;

namespace {

struct Launches {
  std::vector<Step> steps;
};

}  // namespace

NB_MODULE(_ffi, m) {
  // Kernels are held in caches that outlive the module.
  nb::set_leak_warnings(false);

  m.def("set_runtime_path", &SetRuntimePath);
  m.attr("initialize") = nb::capsule(reinterpret_cast<void*>(JaxKernelsInitialize));
  m.attr("execute") = nb::capsule(reinterpret_cast<void*>(JaxKernelsExecute));
  m.attr("execute_streamless") = nb::capsule(reinterpret_cast<void*>(JaxKernelsExecuteStreamless));

  nb::class_<Kernel>(m, "Kernel");
  nb::class_<Launches>(m, "Launches")
      .def(nb::init<std::vector<Step>>())
      .def("run", [](const Launches& launches, uintptr_t stream, const std::vector<int64_t>& addresses) {
        LaunchAll(launches.steps, reinterpret_cast<void*>(stream), addresses);
      });
  nb::class_<Replay>(m, "Replay")
      .def(nb::init<std::vector<Step>, std::vector<nb::tuple>, nb::handle>())
      .def("run", &Replay::Run);
  nb::class_<Signer>(m, "Signer")
      .def(nb::init<std::vector<nb::object>, std::vector<nb::object>, std::vector<nb::object>, nb::object>())
      .def("sign", &Signer::Sign);
  m.def(
      "load",
      [](std::string_view name, std::string_view digest, nb::bytes code, int device) {
        std::string_view bytes(code.c_str(), code.size());
        nb::gil_scoped_release release;
        return &Load(name, digest, bytes, device);
      },
      nb::rv_policy::reference);
  m.def("read_dlpack", &dlpack::Read);
  m.def("device_of", &DeviceOf);
}
