// The single-threaded kernels, as one table for each instruction set.

#pragma once

#include <cstddef>
#include <cstdint>

namespace jinfinity {

enum class Dtype { float32, float16, bfloat16, uint8, int8, uint32 };

constexpr std::size_t kPageBytes = 4096;
// The most columns of a transposed matrix in one call. They make runs that memory serves quickly.
constexpr std::size_t kProductColumns = 512;

enum class Float16 : std::uint16_t {};
enum class Bfloat16 : std::uint16_t {};

// One step's scalars, in the order of the `coefficients` array.
struct Coefficients {
  float first_decay, first_gain, second_decay, second_gain, gradient_scale;
  float second_scale, eps_root, eps, step, decay;
};

struct Update {
  float* weights;
  float* first;
  float* second;
  const void* gradient;
  Dtype gradient_dtype;
  void* copy;  // Null if no half-precision copy is wanted.
  Dtype copy_dtype;
  Coefficients coefficients;
};

// Weights of 24 bits, as jinfinity/optim/compact.py defines them.
struct Planes {
  Bfloat16* high;
  std::int8_t* low;
};

// One axis of a box: its number of elements, and how far apart their indices in the leaf are.
struct Axis {
  std::uint64_t extent, stride;
};

// What the noise of a box depends on.
struct Place {
  std::uint32_t step, leaf;
  std::uint64_t corner;  // The index in the leaf of the box's first element.
  const Axis* axes;      // Innermost first. There is at least one, and the first has stride 1.
  std::size_t rank;
};

struct CompactUpdate {
  Planes weights;
  Bfloat16* first;
  Bfloat16* second;
  const void* gradient;
  Dtype gradient_dtype;
  Coefficients coefficients;
  Place place;
};

// `result = x @ matrix.T`, or `x @ matrix` if that is transposed.
struct Product {
  float* result;       // [rows, outputs]
  const float* x;      // [rows, inputs]
  const void* matrix;  // [outputs, inputs], or [inputs, outputs] if it is transposed.
  Dtype dtype;
  bool is_transposed;
  std::size_t rows, inputs, outputs;
};

// A kernel with `begin` and `end` covers the elements [begin, end), or a product's outputs.
struct Kernels {
  void (*adamw)(const Update& update, std::size_t begin, std::size_t end);
  void (*compact_adamw)(const CompactUpdate& update, std::size_t begin, std::size_t end);
  void (*encode)(Planes target, const void* source, Dtype dtype, std::size_t begin,
                 std::size_t end);
  void (*decode)(float* target, Planes source, std::size_t begin, std::size_t end);
  double (*sum_of_squares)(const void* values, Dtype dtype, std::size_t begin, std::size_t end);
  void (*add)(void* target, const void* source, Dtype dtype, std::size_t begin, std::size_t end);
  void (*add_checksums)(std::uint32_t* sums, const std::uint8_t* pages, std::size_t count,
                        std::size_t skip, std::size_t block_pages);
  void (*project)(const Product& product, std::size_t begin, std::size_t end);
};

extern const Kernels avx512, avx2, neon, baseline;

}  // namespace jinfinity
