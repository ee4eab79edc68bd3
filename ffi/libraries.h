// The two libraries that a launch needs: CuTeDSL's runtime and the CUDA driver. Both are opened on
// first use, so that building needs no CUDA toolkit and importing needs no GPU.
#pragma once

#include <cstddef>
#include <string>

namespace jax_kernels {

struct Runtime {
  std::string path;
  int (*create_module)(void** module, const char* code, size_t size, const char** libraries, size_t count);
  int (*get_function)(void** function, void* module, const char* name);
  int (*destroy_module)(void* module);
  int (*run)(void* function, void** arguments, size_t count);
  const char* (*error_name)(int error);
};

struct Driver {
  int (*init)(unsigned flags);
  int (*get_context)(void** context);
  int (*set_context)(void* context);
  int (*get_context_device)(int* device);
  int (*retain_primary_context)(void** context, int device);
  int (*get_pointer_attribute)(void* value, int attribute, unsigned long long pointer);
  int (*exchange_capture_mode)(int* mode);
  int (*error_name)(int error, const char** name);
  int (*get_device_count)(int* count);
  int (*get_device_name)(char* name, int size, int device);
  int (*get_device_attribute)(int* value, int attribute, int device);
};

// Says where the runtime library is. Has no effect once it has been opened.
void SetRuntimePath(std::string path);

// These throw std::runtime_error, with the remedy, when the library cannot be opened.
const Runtime& GetRuntime();
const Driver& GetDriver();

// These throw std::runtime_error, with the error's name, unless `error` is zero.
void CheckRuntime(int error, const char* step);
void CheckCuda(int error, const char* step);

}  // namespace jax_kernels
