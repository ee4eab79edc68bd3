// What an object file was compiled for, and whether this host and its cards can take it.
#pragma once

#include <string>
#include <string_view>

namespace jax_kernels {

// Throws std::runtime_error if the object file holds code for another type of machine.
void CheckMachine(std::string_view code);

// The compute capability of the object file's cubin, such as 90. It is zero if there is none.
int ArchitectureOf(std::string_view code);

// A sentence that names the visible cards which cannot run such a cubin, with the remedy. Empty if all can.
std::string DescribeOtherCards(int architecture);

}  // namespace jax_kernels
