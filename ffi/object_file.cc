#include "ffi/object_file.h"

#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "ffi/libraries.h"

namespace jax_kernels {
namespace {

constexpr uint16_t kX86 = 62, kArm = 183;  // as ELF numbers them
#ifdef __aarch64__
constexpr uint16_t kThisMachine = kArm;
#else
constexpr uint16_t kThisMachine = kX86;
#endif

template <typename Number>
Number At(std::string_view code, size_t offset) {
  Number number = 0;
  if (offset + sizeof number <= code.size()) std::memcpy(&number, code.data() + offset, sizeof number);
  return number;
}

std::string MachineName(uint16_t machine) {
  return machine == kX86 ? "x86_64" : machine == kArm ? "aarch64" : "ELF machine " + std::to_string(machine);
}

}  // namespace

void CheckMachine(std::string_view code) {
  uint16_t machine = At<uint16_t>(code, 18);
  if (code.substr(0, 4) != "\177ELF" || machine == kThisMachine) return;
  std::string here = MachineName(kThisMachine);
  throw std::runtime_error("it was compiled for " + MachineName(machine) + " hosts, and this host is " + here +
                           "; export the program again, for a target that ends in -" + here);
}

int ArchitectureOf(std::string_view code) {
  // The cubin is in a fatbin. That has a header of 16 bytes, and then each entry has its architecture at byte 28.
  size_t fatbin = code.find(std::string_view("\x50\xed\x55\xba\x01\x00\x10\x00", 8));
  return fatbin == code.npos ? 0 : At<int32_t>(code, fatbin + 16 + 28);
}

std::string DescribeOtherCards(int architecture) {
  constexpr int kMajor = 75, kMinor = 76;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
  const Driver& driver = GetDriver();
  std::string cards;
  int count = 0;
  if (!architecture || driver.get_device_count(&count)) return cards;
  for (int device = 0; device < count; ++device) {
    char name[256] = "";
    int major = 0, minor = 0;
    driver.get_device_name(name, sizeof name, device);
    driver.get_device_attribute(&major, kMajor, device);
    driver.get_device_attribute(&minor, kMinor, device);
    if (10 * major + minor == architecture) continue;
    cards += ", and device " + std::to_string(device) + " (" + name + ") is sm_" + std::to_string(10 * major + minor);
  }
  if (cards.empty()) return cards;
  return ". The kernel is for sm_" + std::to_string(architecture) + cards +
         ". A kernel is loaded on every visible card, so hide other cards with CUDA_VISIBLE_DEVICES, "
         "or compile for the card that is to run it";
}

}  // namespace jax_kernels
