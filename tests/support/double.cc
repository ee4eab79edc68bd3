// A stand-in for CuTeDSL's runtime library and for a CUDA driver with two devices. A launch calls back
// into Python with the "object file", which tests fill with whatever they like.
#include <cstdint>
#include <cstdio>
#include <string>

namespace {
using Callback = int (*)(const char* code, void** arguments, size_t count, int device);
Callback callback;
int loads;
// A context is its device's number plus one.
thread_local intptr_t context;
thread_local int capture_mode;
}  // namespace

extern "C" {
void double_set_callback(Callback function) { callback = function; }
int double_loads() { return loads; }

int CuteDSLRT_Module_Create_From_Bytes(void** module, const char* code, size_t size, const char**, size_t) {
  if (std::string(code, size) == "unreadable") return 2;
  *module = new std::string(code, size);
  return 0;
}
int CuteDSLRT_Module_Get_Function(void** function, void* module, const char*) {
  ++loads;
  *function = module;
  // Loading is an error during a capture, unless the mode is relaxed.
  return static_cast<std::string*>(module)->rfind("unloadable", 0) == 0 || capture_mode != 2;
}
int CuteDSLRT_Module_Destroy(void* module) {
  delete static_cast<std::string*>(module);
  return 0;
}
int CuteDSLRT_Function_Run(void* function, void** arguments, size_t count) {
  int status = callback(static_cast<std::string*>(function)->c_str(), arguments, count, context - 1);
  *static_cast<int32_t*>(arguments[count - 1]) = status;
  return 0;
}
const char* CuteDSLRT_GetErrorName(int error) {
  return error == 2 ? "CuteDSLRT_Error_InvalidBinary" : "CuteDSLRT_Error_CudaError";
}

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 12080, 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
// The second device says that it is a display card.
int cuDeviceGetName(char* name, int size, int device) {
  return std::snprintf(name, size, device ? "NVIDIA T400" : "NVIDIA H100"), 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return *value = attribute == 75 ? (device ? 7 : 9) : (device ? 5 : 0), 0;
}
int cuCtxGetCurrent(intptr_t* current) { return *current = context, 0; }
int cuCtxSetCurrent(intptr_t wanted) { return context = wanted, 0; }
int cuCtxGetDevice(int* device) { return *device = context - 1, 0; }
int cuDevicePrimaryCtxRetain(intptr_t* primary, int device) { return *primary = device + 1, device < 2 ? 0 : 101; }
int cuPointerGetAttribute(int* device, int, unsigned long long) { return *device = 1, 0; }
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }
int cuGetErrorName(int error, const char** name) {
  *name = error == 101 ? "CUDA_ERROR_INVALID_DEVICE" : error == 700 ? "CUDA_ERROR_ILLEGAL_ADDRESS" : nullptr;
  return !*name;
}
}
