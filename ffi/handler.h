// The XLA FFI handler that serves every kernel. CONTRIBUTING.md gives its attributes.
#pragma once

#include "xla/ffi/api/c_api.h"

extern "C" {
XLA_FFI_Error* JaxKernelsInitialize(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* JaxKernelsExecute(XLA_FFI_CallFrame* frame);
// The same on a platform with no streams, which is how the CPU tests reach the launcher.
XLA_FFI_Error* JaxKernelsExecuteStreamless(XLA_FFI_CallFrame* frame);
}
