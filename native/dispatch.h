// Runs a kernel over a whole array: picks the instruction set and spreads blocks over threads.

#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "kernels.h"

namespace jinfinity {

struct InstructionSet {
  std::string name;
  const Kernels& kernels;
};

// Those that this CPU can run, best first.
const std::vector<InstructionSet>& instruction_sets();

void adamw(const Kernels& kernels, const Update& update, std::size_t size, std::size_t threads);

void compact_adamw(const Kernels& kernels, const CompactUpdate& update, std::size_t size,
                   std::size_t threads);

void encode(const Kernels& kernels, Planes target, const void* source, Dtype dtype,
            std::size_t size, std::size_t threads);

void decode(const Kernels& kernels, float* target, Planes source, std::size_t size,
            std::size_t threads);

double sum_of_squares(const Kernels& kernels, const void* values, Dtype dtype, std::size_t size,
                      std::size_t threads);

void add(const Kernels& kernels, void* target, const void* source, Dtype dtype, std::size_t size,
         std::size_t threads);

void project(const Kernels& kernels, const Product& product, std::size_t threads);

void copy(void* target, const void* source, std::size_t bytes, std::size_t threads);

}  // namespace jinfinity
