#include "ffi/kernel.h"

#include <functional>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "ffi/device_guard.h"
#include "ffi/libraries.h"
#include "ffi/object_file.h"

namespace jax_kernels {
namespace {

// Lets this thread load a module while it, or another thread, captures a graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { CheckCuda(GetDriver().exchange_capture_mode(&mode_), "relaxing the capture mode"); }
  ~RelaxedCapture() { GetDriver().exchange_capture_mode(&mode_); }

 private:
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
};

// Adds to an error the cards that cannot run the kernel, which are its likeliest cause.
template <typename Body>
void NamingCards(int architecture, Body body) {
  try {
    body();
  } catch (const std::exception& error) {
    throw std::runtime_error(error.what() + DescribeOtherCards(architecture));
  }
}

void* LoadFunction(std::string_view code, int device) {
  CheckMachine(code);
  const Runtime& runtime = GetRuntime();
  DeviceGuard guard(device);
  RelaxedCapture relaxed;
  void* module = nullptr;
  // An object file finds some of the runtime's own symbols, the tensor map encoder among them, only here.
  const char* libraries[] = {runtime.path.c_str()};
  CheckRuntime(runtime.create_module(&module, code.data(), code.size(), libraries, 1), "reading the object file");
  void* function = nullptr;
  int error = runtime.get_function(&function, module, "entry");
  if (error) runtime.destroy_module(module);
  NamingCards(ArchitectureOf(code), [&] { CheckRuntime(error, "loading"); });
  return function;
}

}  // namespace

const Kernel& Load(std::string_view name, std::string_view digest, std::string_view code, int device) {
  static std::shared_mutex mutex;
  // Leaked, so that no destructor runs while XLA's threads are still at work on exit.
  static auto& kernels = *new std::map<std::string, std::map<int, Kernel>, std::less<>>;
  if (std::shared_lock lock(mutex); true) {
    if (auto loaded = kernels.find(digest); loaded != kernels.end()) {
      if (auto kernel = loaded->second.find(device); kernel != loaded->second.end()) return kernel->second;
    }
  }
  std::unique_lock lock(mutex);
  auto& on_devices = kernels[std::string(digest)];
  void* function = on_devices.empty() ? Naming(name, [&] { return LoadFunction(code, device); })
                                      : on_devices.begin()->second.function;
  return on_devices.emplace(device, Kernel{std::string(name), device, function, ArchitectureOf(code)}).first->second;
}

void Launch(const Kernel& kernel, void* stream, int64_t* slots, size_t count) {
  Naming(kernel.name, [&] {
    if (count > kMaxArguments) throw std::runtime_error("too many arguments");
    // The entry takes the addresses of: the stream, each argument, and a place for CUDA's status.
    int32_t status = 0;
    void* addresses[kMaxArguments + 2] = {&stream};
    for (size_t i = 0; i < count; ++i) addresses[i + 1] = &slots[i];
    addresses[count + 1] = &status;
    DeviceGuard guard(kernel.device);
    int error = GetRuntime().run(kernel.function, addresses, count + 2);
    NamingCards(kernel.architecture, [&] {
      CheckCuda(status, "launching");
      CheckRuntime(error, "launching");
    });
  });
}

void LaunchAll(const std::vector<Step>& steps, void* stream, const std::vector<int64_t>& addresses) {
  std::vector<int64_t> slots;
  slots.reserve(kMaxArguments);
  for (const auto& [kernel, constants, pointers] : steps) {
    slots = constants;
    for (const auto& [slot, buffer, offset] : pointers) slots.at(slot) = addresses.at(buffer) + offset;
    Launch(*kernel, stream, slots.data(), slots.size());
  }
}

}  // namespace jax_kernels
