#include "dispatch.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "float_mode.h"
#include "parallel.h"

#if defined(JI_HAS_AVX2)
#include <cpuid.h>
#endif

namespace jinfinity {
namespace {

// A block of AdamW takes about 100 microseconds, several times the cost of waking a thread.
// Changing this changes the last bits of every norm.
constexpr std::size_t kBlockSize = 1 << 16;
// Copying this much takes about as long.
constexpr std::size_t kCopyBytes = 1 << 19;
// A block of a product has about this many weights, in outputs that make whole tiles and vectors.
constexpr std::size_t kProductWeights = 1 << 18, kProductOutputs = 48;

std::size_t count_blocks(std::size_t size) { return (size + kBlockSize - 1) / kBlockSize; }

template <typename Function>
void for_each_block(std::size_t size, std::size_t threads, Function function) {
  parallel_for(count_blocks(size), threads, [&](std::size_t block) {
    const FlushSubnormals mode;
    function(block, block * kBlockSize, std::min(size, (block + 1) * kBlockSize));
  });
}

#if defined(JI_HAS_AVX2)
// Older Clang's __builtin_cpu_supports does not know this feature.
bool supports_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

std::vector<InstructionSet> detect_instruction_sets() {
  std::vector<InstructionSet> sets;
#if defined(JI_HAS_AVX512)
  if (__builtin_cpu_supports("avx512f")) sets.push_back({"avx512", avx512});
#endif
#if defined(JI_HAS_AVX2)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && supports_f16c()) {
    sets.push_back({"avx2", avx2});
  }
#endif
#if defined(JI_HAS_NEON)
  sets.push_back({"neon", neon});
#endif
  sets.push_back({"baseline", baseline});
  return sets;
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = detect_instruction_sets();
  return sets;
}

void adamw(const Kernels& kernels, const Update& update, std::size_t size, std::size_t threads) {
  for_each_block(size, threads, [&](std::size_t, std::size_t begin, std::size_t end) {
    kernels.adamw(update, begin, end);
  });
}

void compact_adamw(const Kernels& kernels, const CompactUpdate& update, std::size_t size,
                   std::size_t threads) {
  for_each_block(size, threads, [&](std::size_t, std::size_t begin, std::size_t end) {
    kernels.compact_adamw(update, begin, end);
  });
}

void encode(const Kernels& kernels, Planes target, const void* source, Dtype dtype,
            std::size_t size, std::size_t threads) {
  for_each_block(size, threads, [&](std::size_t, std::size_t begin, std::size_t end) {
    kernels.encode(target, source, dtype, begin, end);
  });
}

void decode(const Kernels& kernels, float* target, Planes source, std::size_t size,
            std::size_t threads) {
  for_each_block(size, threads, [&](std::size_t, std::size_t begin, std::size_t end) {
    kernels.decode(target, source, begin, end);
  });
}

double sum_of_squares(const Kernels& kernels, const void* values, Dtype dtype, std::size_t size,
                      std::size_t threads) {
  std::vector<double> sums(count_blocks(size));
  for_each_block(size, threads, [&](std::size_t block, std::size_t begin, std::size_t end) {
    sums[block] = kernels.sum_of_squares(values, dtype, begin, end);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void add(const Kernels& kernels, void* target, const void* source, Dtype dtype, std::size_t size,
         std::size_t threads) {
  for_each_block(size, threads, [&](std::size_t, std::size_t begin, std::size_t end) {
    kernels.add(target, source, dtype, begin, end);
  });
}

void project(const Kernels& kernels, const Product& product, std::size_t threads) {
  const std::size_t tiles = kProductWeights / kProductOutputs / product.inputs + 1;
  const std::size_t step = product.is_transposed ? kProductColumns : tiles * kProductOutputs;
  parallel_for((product.outputs + step - 1) / step, threads, [&](std::size_t block) {
    const FlushSubnormals mode;
    kernels.project(product, block * step, std::min(product.outputs, (block + 1) * step));
  });
}

void copy(void* target, const void* source, std::size_t bytes, std::size_t threads) {
  parallel_for((bytes + kCopyBytes - 1) / kCopyBytes, threads, [&](std::size_t block) {
    const std::size_t begin = block * kCopyBytes;
    std::memcpy(static_cast<char*>(target) + begin, static_cast<const char*>(source) + begin,
                std::min(kCopyBytes, bytes - begin));
  });
}

}  // namespace jinfinity
