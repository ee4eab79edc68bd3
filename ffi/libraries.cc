#include "ffi/libraries.h"

#include <dlfcn.h>

#include <mutex>
#include <stdexcept>
#include <utility>

namespace jax_kernels {
namespace {

std::mutex path_mutex;
std::string runtime_path;

constexpr char kRuntimeRemedy[] =
    "install nvidia-cutlass-dsl, or set JAX_KERNELS_RUNTIME_LIBRARY to the path of its libcute_dsl_runtime.so";

void* Open(const std::string& path, const char* remedy) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(std::string(dlerror()) + "; " + remedy);
  return library;
}

template <typename Function>
void Bind(Function& function, void* library, const char* name) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (!function) throw std::runtime_error(dlerror());
}

Runtime OpenRuntime() {
  std::lock_guard lock(path_mutex);
  if (runtime_path.empty()) {
    throw std::runtime_error(std::string("CuTeDSL's runtime library was not found; ") + kRuntimeRemedy);
  }
  void* library = Open(runtime_path, kRuntimeRemedy);
  Runtime runtime;
  runtime.path = runtime_path;
  Bind(runtime.create_module, library, "CuteDSLRT_Module_Create_From_Bytes");
  Bind(runtime.get_function, library, "CuteDSLRT_Module_Get_Function");
  Bind(runtime.destroy_module, library, "CuteDSLRT_Module_Destroy");
  Bind(runtime.run, library, "CuteDSLRT_Function_Run");
  Bind(runtime.error_name, library, "CuteDSLRT_GetErrorName");
  return runtime;
}

Driver OpenDriver() {
  void* library = Open("libcuda.so.1", "install NVIDIA's driver");
  Driver driver;
  Bind(driver.init, library, "cuInit");
  Bind(driver.get_context, library, "cuCtxGetCurrent");
  Bind(driver.set_context, library, "cuCtxSetCurrent");
  Bind(driver.get_context_device, library, "cuCtxGetDevice");
  Bind(driver.retain_primary_context, library, "cuDevicePrimaryCtxRetain");
  Bind(driver.get_pointer_attribute, library, "cuPointerGetAttribute");
  Bind(driver.exchange_capture_mode, library, "cuThreadExchangeStreamCaptureMode");
  Bind(driver.error_name, library, "cuGetErrorName");
  Bind(driver.get_device_count, library, "cuDeviceGetCount");
  Bind(driver.get_device_name, library, "cuDeviceGetName");
  Bind(driver.get_device_attribute, library, "cuDeviceGetAttribute");
  // A failure here comes back, with its name, from the first call that needs the driver.
  driver.init(0);
  return driver;
}

}  // namespace

void SetRuntimePath(std::string path) {
  std::lock_guard lock(path_mutex);
  runtime_path = std::move(path);
}

const Runtime& GetRuntime() {
  static const Runtime& runtime = *new Runtime(OpenRuntime());
  return runtime;
}

const Driver& GetDriver() {
  static const Driver driver = OpenDriver();
  return driver;
}

void CheckRuntime(int error, const char* step) {
  if (error) throw std::runtime_error(std::string(step) + " failed with " + GetRuntime().error_name(error));
}

void CheckCuda(int error, const char* step) {
  if (!error) return;
  // CUDA's runtime and driver give the same number to the errors that they share.
  const char* name = nullptr;
  if (GetDriver().error_name(error, &name) || !name) name = "an error that the driver cannot name";
  throw std::runtime_error(std::string(step) + " failed with " + name + " (CUDA error " +
                           std::to_string(error) + ")");
}

}  // namespace jax_kernels
