// What the kernels' loops share: element types, tails, strips and prefetching.

#pragma once

#include "kernels.h"
#include "vectors.h"

namespace jinfinity {
namespace {

// Calls `function` with `data` as a pointer to its real element type.
template <typename Function>
auto with_elements(const void* data, Dtype dtype, Function function) {
  if (dtype == Dtype::float32) return function(static_cast<const float*>(data));
  if (dtype == Dtype::float16) return function(static_cast<const Float16*>(data));
  return function(static_cast<const Bfloat16*>(data));
}

// The last elements of an array, padded with zeros so that they take the vector path too.
template <typename Element, std::size_t kSize = kLanes>
struct Tail {
  Element data[kSize] = {};
  std::size_t size;

  Tail(const Element* source, std::size_t count) : size(count) {
    if (source) std::memcpy(data, source, size * sizeof(Element));
  }

  void copy_to(Element* target) const {
    if (target) std::memcpy(target, data, size * sizeof(Element));
  }
};

// Rounding in the update's own loop lengthens a chain of dependent instructions that already holds
// a square root and a division. So it follows strip by strip, from the L1 cache.
constexpr std::size_t kStripSize = 256;

// The address may lie past the array, which is harmless to a prefetch but not allowed of a pointer.
template <typename Element>
inline void prefetch_at(const Element* position, std::size_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(position) +
                                                   ahead * sizeof(Element)));
}

// Fetches a strip ahead, since the hardware's prefetcher stops at each page boundary.
template <typename... Element>
inline void prefetch(const Element*... position) {
  (prefetch_at(position, kStripSize), ...);
}

}  // namespace
}  // namespace jinfinity
