// Multiplies a few float32 rows by a matrix of any float type, which is read once, where it lies.
//
// The sums are float32. Their order depends on the vector width, but not on the other rows or on
// how the outputs are divided among threads.

#pragma once

#include "kernels.h"
#include "loops.h"

namespace jinfinity {
namespace {

// A tile's sums, its weights and one vector of a row must fit the registers: 32 or 16 of them.
constexpr std::size_t kTileOutputs = kLanes == 16 ? 4 : 3;
constexpr std::size_t kTileRows = kLanes == 16 ? 6 : 3;
// The rows that stay in the L2 cache while the matrix goes by.
constexpr std::size_t kCachedRows = 36;
// For a transposed matrix, the inputs whose weights are in registers together, and the rows whose
// sums are in the L1 cache together.
constexpr std::size_t kTileInputs = 8, kPanelRows = 16;

inline std::size_t least(std::size_t a, std::size_t b) { return a < b ? a : b; }

template <typename Element>
inline Floats load_first(const Element* source, std::size_t count) {
  return load(Tail<Element>(source, count).data);
}

inline float sum_of_lanes(Floats x) {
  float lanes[kLanes];
  store(lanes, x);
  for (std::size_t half = kLanes / 2; half > 0; half /= 2) {
    for (std::size_t i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

// Loads a vector from each of kCount consecutive rows, and prefetches those of the next kCount.
template <std::size_t kCount, typename Element, typename Fetch>
inline void load_rows(Floats (&weights)[kCount], const Element* first, std::size_t width,
                      Fetch fetch) {
#pragma GCC unroll 8
  for (std::size_t row = 0; row < kCount; ++row) {
    prefetch_at(first + row * width, kCount * width);
    weights[row] = fetch(first + row * width);
  }
}

// The dot products of kRows rows with kOutputs consecutive rows of the matrix.
template <std::size_t kRows, std::size_t kOutputs, typename Element>
void dot_tile(const Product& product, const Element* matrix, std::size_t row, std::size_t output) {
  const std::size_t inputs = product.inputs, split = inputs - inputs % kLanes;
  const float* x = product.x + row * inputs;
  matrix += output * inputs;
  Floats sums[kRows][kOutputs] = {};
  const auto add = [&](std::size_t i, auto fetch) {
    Floats weights[kOutputs];
    load_rows(weights, matrix + i, inputs, fetch);
#pragma GCC unroll 8
    for (std::size_t r = 0; r < kRows; ++r) {
      const Floats values = fetch(x + r * inputs + i);
#pragma GCC unroll 8
      for (std::size_t o = 0; o < kOutputs; ++o) {
        sums[r][o] = multiply_add(values, weights[o], sums[r][o]);
      }
    }
  };
  for (std::size_t i = 0; i < split; i += kLanes) add(i, [](auto* at) { return load(at); });
  if (split < inputs) add(split, [&](auto* at) { return load_first(at, inputs - split); });
#pragma GCC unroll 8
  for (std::size_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (std::size_t o = 0; o < kOutputs; ++o) {
      product.result[(row + r) * product.outputs + output + o] = sum_of_lanes(sums[r][o]);
    }
  }
}

// Covers the rows [row, stop) with tiles of kRows, and what is left with a lower one.
template <std::size_t kRows, std::size_t kOutputs, typename Element>
void dot_tiles(const Product& product, const Element* matrix, std::size_t row, std::size_t stop,
               std::size_t output) {
  for (; row + kRows <= stop; row += kRows) dot_tile<kRows, kOutputs>(product, matrix, row, output);
  if constexpr (kRows > 1) dot_tiles<kRows - 1, kOutputs>(product, matrix, row, stop, output);
}

template <typename Element>
void multiply_by_rows(const Product& product, const Element* matrix, std::size_t begin,
                      std::size_t end) {
  for (std::size_t row = 0; row < product.rows; row += kCachedRows) {
    const std::size_t stop = least(product.rows, row + kCachedRows);
    std::size_t output = begin;
    for (; output + kTileOutputs <= end; output += kTileOutputs) {
      dot_tiles<kTileRows, kTileOutputs>(product, matrix, row, stop, output);
    }
    for (; output < end; ++output) dot_tiles<kTileRows, 1>(product, matrix, row, stop, output);
  }
}

// The sums for some rows and some columns of a transposed matrix. They are kept apart from the
// result, whose rows are often a multiple of 4 KiB apart and would evict each other from the cache.
struct Panel {
  std::size_t row, rows, column, columns;
  Floats sums[kProductColumns / kLanes][kPanelRows];
};

// Adds the terms of kInputs consecutive rows of a transposed matrix.
template <std::size_t kInputs, typename Element>
void add_terms(const Product& product, const Element* matrix, std::size_t input, Panel& panel) {
  const std::size_t rows = panel.rows, outputs = product.outputs;
  const std::size_t rest = panel.columns % kLanes, split = panel.columns - rest;
  matrix += input * outputs + panel.column;
  float x[kPanelRows][kInputs];
  for (std::size_t r = 0; r < rows; ++r) {
    std::memcpy(x[r], product.x + (panel.row + r) * product.inputs + input, sizeof x[r]);
  }
  const auto add = [&](std::size_t o, auto fetch) {
    Floats weights[kInputs];
    load_rows(weights, matrix + o, outputs, fetch);
    for (std::size_t r = 0; r < rows; ++r) {
      Floats sums = panel.sums[o / kLanes][r];
#pragma GCC unroll 8
      for (std::size_t i = 0; i < kInputs; ++i) {
        sums = multiply_add(x[r][i] - Floats{}, weights[i], sums);
      }
      panel.sums[o / kLanes][r] = sums;
    }
  };
  for (std::size_t o = 0; o < split; o += kLanes) add(o, [](auto* at) { return load(at); });
  if (rest) add(split, [&](auto* at) { return load_first(at, rest); });
}

template <typename Element>
void multiply_by_columns(const Product& product, const Element* matrix, std::size_t begin,
                         std::size_t end) {
  for (std::size_t row = 0; row < product.rows; row += kPanelRows) {
    Panel panel{row, least(product.rows - row, kPanelRows), begin, end - begin, {}};
    std::size_t input = 0;
    for (; input + kTileInputs <= product.inputs; input += kTileInputs) {
      add_terms<kTileInputs>(product, matrix, input, panel);
    }
    for (; input < product.inputs; ++input) add_terms<1>(product, matrix, input, panel);
    for (std::size_t r = 0; r < panel.rows; ++r) {
      for (std::size_t o = 0; o < panel.columns; o += kLanes) {
        std::memcpy(product.result + (row + r) * product.outputs + begin + o,
                    &panel.sums[o / kLanes][r], least(panel.columns - o, kLanes) * sizeof(float));
      }
    }
  }
}

void project(const Product& product, std::size_t begin, std::size_t end) {
  with_elements(product.matrix, product.dtype, [&](auto* matrix) {
    if (product.is_transposed) return multiply_by_columns(product, matrix, begin, end);
    multiply_by_rows(product, matrix, begin, end);
  });
}

}  // namespace
}  // namespace jinfinity
