#pragma once

namespace jax_kernels {

// Makes a device current on this thread, and gives the caller's context back however the scope ends.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  void* previous_ = nullptr;
  bool switched_ = false;
};

// The device that holds this address. Touches no stream and no context.
int DeviceOf(unsigned long long pointer);

}  // namespace jax_kernels
