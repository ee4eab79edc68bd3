#include "ffi/handler.h"

#include <algorithm>
#include <stdexcept>

#include "ffi/kernel.h"
#include "xla/ffi/api/ffi.h"

namespace jax_kernels {
namespace {

namespace ffi = xla::ffi;
using Words = ffi::Span<const int64_t>;

// An argument is four words: its kind, then up to three fields. Exported programs hold this encoding.
enum Kind : int64_t { kConstant = 0, kPointer = 1, kSize = 2 };
constexpr size_t kWordsPerArgument = 4;

// Buffers are numbered operands first, then results.
ffi::AnyBuffer BufferAt(int64_t index, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  size_t position = static_cast<size_t>(index);
  if (position < operands.size()) return *operands.get<ffi::AnyBuffer>(position);
  if (position - operands.size() < results.size()) {
    return **results.get<ffi::AnyBuffer>(position - operands.size());
  }
  throw std::runtime_error("an argument names buffer " + std::to_string(index) + ", but the call has " +
                           std::to_string(operands.size() + results.size()));
}

// The product of dimensions[start:stop], with Python's meaning of a slice.
int64_t Product(Words dimensions, int64_t start, int64_t stop) {
  int64_t rank = static_cast<int64_t>(dimensions.size());
  auto place = [&](int64_t axis) { return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank); };
  int64_t product = 1;
  for (int64_t axis = place(start); axis < place(stop); ++axis) product *= dimensions[axis];
  return product;
}

// An alignment of zero, as in older exports, is not checked. A launch on a misaligned address would end the CUDA context.
int64_t AlignedAddress(ffi::AnyBuffer buffer, int64_t index, int64_t alignment) {
  int64_t address = reinterpret_cast<int64_t>(buffer.untyped_data());
  if (alignment <= 0 || address % alignment == 0) return address;
  throw std::runtime_error("buffer " + std::to_string(index) + " is not aligned to " + std::to_string(alignment) +
                           " bytes, because XLA passed a slice of a larger array in place. Pass the call's operands "
                           "and its results through jax.lax.optimization_barrier, one by one");
}

int64_t Resolve(const int64_t* words, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  switch (words[0]) {
    case kConstant:
      return words[1];
    case kPointer:
      return AlignedAddress(BufferAt(words[1], operands, results), words[1], words[2]);
    case kSize:
      return Product(BufferAt(words[1], operands, results).dimensions(), words[2], words[3]);
  }
  throw std::runtime_error("an argument has the unknown kind " + std::to_string(words[0]));
}

template <typename Body>
ffi::Error Reporting(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

// Loading happens here, ahead of any capture of a command buffer.
ffi::Error Initialize(int32_t device, ffi::RemainingArgs, ffi::RemainingRets, std::string_view name,
                      std::string_view digest, std::string_view code, Words) {
  return Reporting([&] { Load(name, digest, code, device); });
}

ffi::Error Execute(void* stream, int32_t device, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view name, std::string_view digest, std::string_view code, Words arguments) {
  return Reporting([&] {
    int64_t slots[kMaxArguments];
    size_t count = arguments.size() / kWordsPerArgument;
    Naming(name, [&] {
      if (count > kMaxArguments || arguments.size() % kWordsPerArgument) {
        throw std::runtime_error("its argument list is malformed or too long");
      }
      for (size_t i = 0; i < count; ++i) slots[i] = Resolve(&arguments[i * kWordsPerArgument], operands, results);
    });
    Launch(Load(name, digest, code, device), stream, slots, count);
  });
}

ffi::Error ExecuteStreamless(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view name,
                             std::string_view digest, std::string_view code, Words arguments) {
  return Execute(nullptr, 0, operands, results, name, digest, code, arguments);
}

template <typename Binding>
auto WithCall(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("name")
      .template Attr<std::string_view>("digest")
      .template Attr<std::string_view>("code")
      .template Attr<Words>("arguments");
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxKernelsInitialize, Initialize,
                              WithCall(ffi::Ffi::BindInitialize().Ctx<ffi::DeviceOrdinal>()),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxKernelsExecute, Execute,
                              WithCall(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>().Ctx<ffi::DeviceOrdinal>()),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxKernelsExecuteStreamless, ExecuteStreamless, WithCall(ffi::Ffi::Bind()));

}  // namespace jax_kernels
