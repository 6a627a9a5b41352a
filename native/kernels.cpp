// AdamW, the sum of squares and addition, compiled once for each instruction set together with
// compact.h, hashes.h and products.h. JI_TARGET names the table.
//
// Except in the products, every operation is a correctly rounded IEEE one, in the same order
// whatever the vector width, so all instruction sets give the same numbers.

#include "kernels.h"

#include <type_traits>

#include "compact.h"
#include "hashes.h"
#include "loops.h"
#include "products.h"

namespace jinfinity {
namespace {

// Not inlined: two copies could order a product's operands differently, and so pick different
// NaN payloads for a tail and for the rest.
template <typename Gradient, typename Copy>
__attribute__((noinline)) void update_vectors(const Coefficients& coefficients, float* weights,
                                              float* first, float* second, const Gradient* gradient,
                                              Copy* copy, std::size_t size) {
  // A local cannot alias the arrays, so the scalars are broadcast once, outside the loop.
  const Coefficients c = coefficients;
  for (std::size_t begin = 0; begin < size; begin += kStripSize) {
    const std::size_t end = size - begin < kStripSize ? size : begin + kStripSize;
    for (std::size_t i = begin; i < end; i += kLanes) {
      prefetch(weights + i, first + i, second + i, gradient + i);
      if (copy) prefetch(copy + i);
      const Floats g = load(gradient + i);
      const Floats s = c.gradient_scale * g;
      const Floats m = c.first_decay * load(first + i) + c.first_gain * g;
      const Floats v = c.second_decay * load(second + i) + c.second_gain * (s * s);
      const Floats direction = m / (square_root(c.second_scale * v + c.eps_root) + c.eps);
      const Floats w = load(weights + i);
      store(first + i, m);
      store(second + i, v);
      // Without decay, even an infinite weight has no part in its change.
      const Floats change = c.step * direction;
      store(weights + i, w + (c.decay == 0 ? change : change + c.decay * w));
    }
    if (copy) {
      for (std::size_t i = begin; i < end; i += kLanes) store(copy + i, load(weights + i));
    }
  }
}

template <typename Gradient, typename Copy>
void update_range(const Update& update, const Gradient* gradient, Copy* copy, std::size_t begin,
                  std::size_t end) {
  const std::size_t rest = (end - begin) % kLanes, split = end - rest;
  update_vectors(update.coefficients, update.weights + begin, update.first + begin,
                 update.second + begin, gradient + begin, copy ? copy + begin : nullptr,
                 split - begin);
  if (rest == 0) return;

  Tail<float> w(update.weights + split, rest);
  Tail<float> m(update.first + split, rest);
  Tail<float> v(update.second + split, rest);
  Tail<Gradient> g(gradient + split, rest);
  Tail<Copy> rounded(nullptr, rest);
  update_vectors(update.coefficients, w.data, m.data, v.data, g.data, rounded.data, kLanes);
  w.copy_to(update.weights + split);
  m.copy_to(update.first + split);
  v.copy_to(update.second + split);
  rounded.copy_to(copy ? copy + split : nullptr);
}

void adamw(const Update& update, std::size_t begin, std::size_t end) {
  with_elements(update.gradient, update.gradient_dtype, [&](auto* gradient) {
    if (update.copy_dtype == Dtype::float16) {
      update_range(update, gradient, static_cast<Float16*>(update.copy), begin, end);
    } else {
      update_range(update, gradient, static_cast<Bfloat16*>(update.copy), begin, end);
    }
  });
}

// Element i goes to accumulator i % kAccumulators at every vector width, which fixes the order.
constexpr std::size_t kAccumulators = 32;

template <typename Element>
inline void accumulate_squares(double (&sums)[kAccumulators], const Element* values) {
  float floats[kAccumulators];
  for (std::size_t i = 0; i < kAccumulators; i += kLanes) store(floats + i, load(values + i));
  for (std::size_t i = 0; i < kAccumulators; ++i) sums[i] += double{floats[i]} * double{floats[i]};
}

template <typename Element>
double sum_range(const Element* values, std::size_t begin, std::size_t end) {
  const std::size_t rest = (end - begin) % kAccumulators, split = end - rest;
  double sums[kAccumulators] = {};
  for (std::size_t i = begin; i < split; i += kAccumulators) accumulate_squares(sums, values + i);
  accumulate_squares(sums, Tail<Element, kAccumulators>(values + split, rest).data);

  double total = 0;
  for (double sum : sums) total += sum;
  return total;
}

double sum_of_squares(const void* values, Dtype dtype, std::size_t begin, std::size_t end) {
  return with_elements(values, dtype, [&](auto* typed) { return sum_range(typed, begin, end); });
}

template <typename Element>
void add_range(Element* target, const Element* source, std::size_t begin, std::size_t end) {
  const std::size_t rest = (end - begin) % kLanes, split = end - rest;
  for (std::size_t i = begin; i < split; i += kLanes) {
    store(target + i, load(target + i) + load(source + i));
  }
  Tail<Element> sums(target + split, rest);
  store(sums.data, load(sums.data) + load(Tail<Element>(source + split, rest).data));
  sums.copy_to(target + split);
}

void add(void* target, const void* source, Dtype dtype, std::size_t begin, std::size_t end) {
  with_elements(source, dtype, [&](auto* typed) {
    add_range(static_cast<std::decay_t<decltype(*typed)>*>(target), typed, begin, end);
  });
}

}  // namespace

const Kernels JI_TARGET = {adamw,          compact_adamw, encode,        decode,
                           sum_of_squares, add,           add_checksums, project};

}  // namespace jinfinity
