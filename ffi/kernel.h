// The one loader and the one launcher, shared by the XLA handler and by direct launches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace jax_kernels {

constexpr size_t kMaxArguments = 64;

// A loaded object file. Never unloaded, because a captured graph may outlive every other owner.
struct Kernel {
  std::string name;
  int device;
  void* function;
  int architecture;
};

// The kernel for launches on `device`. The runtime prepares `code` on every visible card, so each digest is
// loaded once.
// Throws std::runtime_error, naming the kernel.
const Kernel& Load(std::string_view name, std::string_view digest, std::string_view code, int device);

// Enqueues the kernel. Every argument has a slot of 8 bytes; a narrower one is in its low bytes.
// Neither allocates nor synchronises. Throws std::runtime_error, naming the kernel.
void Launch(const Kernel& kernel, void* stream, int64_t* slots, size_t count);

// A launch whose arguments are known but for the buffers' addresses: the kernel, its slots, and for each
// pointer among them its slot, its buffer's number and an offset into that buffer.
using Step = std::tuple<const Kernel*, std::vector<int64_t>, std::vector<std::tuple<size_t, size_t, int64_t>>>;

// Enqueues the steps in order. Throws as Launch does.
void LaunchAll(const std::vector<Step>& steps, void* stream, const std::vector<int64_t>& addresses);

// Rethrows whatever `body` throws as a std::runtime_error that names the kernel.
template <typename Body>
decltype(auto) Naming(std::string_view name, Body body) {
  try {
    return body();
  } catch (const std::exception& error) {
    throw std::runtime_error("jax-kernels: kernel " + std::string(name) + ": " + error.what());
  }
}

}  // namespace jax_kernels
