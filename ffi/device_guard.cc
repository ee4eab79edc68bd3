#include "ffi/device_guard.h"

#include <map>
#include <mutex>

#include "ffi/libraries.h"

namespace jax_kernels {
namespace {

// Retained once and never released: loaded kernels live as long as the process.
void* PrimaryContext(int device) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<int, void*>;
  std::lock_guard lock(mutex);
  if (auto found = contexts.find(device); found != contexts.end()) return found->second;
  void* context = nullptr;
  CheckCuda(GetDriver().retain_primary_context(&context, device), "opening the device");
  return contexts[device] = context;
}

}  // namespace

int DeviceOf(unsigned long long pointer) {
  constexpr int kDeviceOrdinal = 9;  // CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
  int device = 0;
  CheckCuda(GetDriver().get_pointer_attribute(&device, kDeviceOrdinal, pointer), "finding a buffer's device");
  return device;
}

DeviceGuard::DeviceGuard(int device) {
  const Driver& driver = GetDriver();
  CheckCuda(driver.get_context(&previous_), "reading the current context");
  int current = -1;
  if (previous_) CheckCuda(driver.get_context_device(&current), "reading the current device");
  if (current == device) return;
  CheckCuda(driver.set_context(PrimaryContext(device)), "switching the device");
  switched_ = true;
}

DeviceGuard::~DeviceGuard() {
  if (switched_) GetDriver().set_context(previous_);
}

}  // namespace jax_kernels
