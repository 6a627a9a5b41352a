// The vector types of the instruction set being compiled, and conversions to and from memory.
//
// Arithmetic is written with the compiler's vector extension. Only the square root, the fused
// multiply-add, changes of element width and the test of a comparison's lanes differ by
// instruction set.

#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels.h"

#if defined(JI_TARGET_AVX512) && !defined(__clang__)
// GCC 12 warns of the undefined values that its own AVX-512 header passes on purpose.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#if defined(JI_TARGET_AVX512) || defined(JI_TARGET_AVX2)
#include <immintrin.h>
#elif defined(JI_TARGET_NEON)
#include <arm_neon.h>
#endif

namespace jinfinity {
// Internal linkage keeps the linker from giving one instruction set's code to another's callers.
namespace {

#if defined(JI_TARGET_AVX512)
constexpr std::size_t kLanes = 16;
#elif defined(JI_TARGET_AVX2)
constexpr std::size_t kLanes = 8;
#else
constexpr std::size_t kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Halves __attribute__((vector_size(2 * kLanes)));

constexpr std::int32_t kMagnitudeMask = 0x7fffffff;
constexpr std::int32_t kInfinity = 0x7f800000;

#if defined(JI_TARGET_AVX512)

inline Words widen(Halves x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
inline Halves narrow(Words x) { return (Halves)_mm512_cvtepi32_epi16((__m512i)x); }
inline bool any(Ints x) { return _mm512_test_epi32_mask((__m512i)x, (__m512i)x); }
inline Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
inline Floats multiply_add(Floats x, Floats y, Floats z) { return _mm512_fmadd_ps(x, y, z); }
inline Floats from_float16(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
inline Halves to_float16(Floats x) { return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

#elif defined(JI_TARGET_AVX2)

inline Words widen(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
inline Halves narrow(Words x) {
  const __m128i low = _mm256_castsi256_si128((__m256i)x);
  return (Halves)_mm_packus_epi32(low, _mm256_extracti128_si256((__m256i)x, 1));
}
inline bool any(Ints x) { return _mm256_movemask_ps((__m256)x); }
inline Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
inline Floats multiply_add(Floats x, Floats y, Floats z) { return _mm256_fmadd_ps(x, y, z); }
inline Floats from_float16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
inline Halves to_float16(Floats x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

#elif defined(JI_TARGET_NEON)

inline Words widen(Halves x) { return (Words)vmovl_u16((uint16x4_t)x); }
inline Halves narrow(Words x) { return (Halves)vmovn_u32((uint32x4_t)x); }
inline bool any(Ints x) { return vmaxvq_u32((uint32x4_t)x); }
inline Floats square_root(Floats x) { return (Floats)vsqrtq_f32((float32x4_t)x); }
inline Floats multiply_add(Floats x, Floats y, Floats z) {
  return (Floats)vfmaq_f32((float32x4_t)z, (float32x4_t)x, (float32x4_t)y);
}
inline Floats from_float16(Halves x) { return (Floats)vcvt_f32_f16((float16x4_t)x); }
inline Halves to_float16(Floats x) { return (Halves)vcvt_f16_f32((float32x4_t)x); }

#else

// The difference between the exponent biases of float32 and float16, in float32's exponent field.
constexpr std::int32_t kRebias = (127 - 15) << 23;

inline Words widen(Halves x) { return __builtin_convertvector(x, Words); }
inline Halves narrow(Words x) { return __builtin_convertvector(x, Halves); }
inline bool any(Ints x) { return x[0] | x[1] | x[2] | x[3]; }
inline Floats multiply_add(Floats x, Floats y, Floats z) { return x * y + z; }

inline Floats square_root(Floats x) {
  for (std::size_t lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

inline Floats from_float16(Halves x) {
  const Words bits = widen(x);
  const Ints magnitude = (Ints)bits & 0x7fff;
  const Ints normal = (magnitude << 13) + kRebias;
  const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  Ints result = magnitude < 0x0400 ? subnormal : normal;
  result = magnitude >= 0x7c00 ? normal | kInfinity : result;
  return (Floats)((Words)result | (bits & 0x8000) << 16);
}

inline Halves to_float16(Floats x) {
  constexpr std::int32_t kOneHalf = 0x3f000000;
  constexpr std::int32_t kSmallestNormal = 0x38800000, kTooLarge = 0x47800000;
  const Ints magnitude = (Ints)x & kMagnitudeMask;
  const Ints normal = (magnitude - kRebias + 0x0fff + ((magnitude >> 13) & 1)) >> 13;
  // The last place of 0.5 is float16's smallest subnormal, so this addition does the rounding.
  const Ints subnormal = (Ints)((Floats)magnitude + 0.5f) - kOneHalf;
  Ints result = magnitude < kSmallestNormal ? subnormal : normal;
  result = magnitude >= kTooLarge ? Ints{} + 0x7c00 : result;
  result = magnitude > kInfinity ? ((magnitude >> 13) & 0x03ff) | 0x7e00 : result;
  return narrow((Words)result | (((Words)x >> 16) & 0x8000));
}

#endif

inline Floats from_bfloat16(Halves x) { return (Floats)(widen(x) << 16); }

inline Halves to_bfloat16(Floats x) {
  const Words bits = (Words)x;
  const Words rounded = bits + 0x7fff + ((bits >> 16) & 1);
  // Rounding could carry a NaN's payload into its sign, which would leave a zero.
  const Words result = ((Ints)x & kMagnitudeMask) > kInfinity ? bits | 0x00400000 : rounded;
  return narrow(result >> 16);
}

template <typename Vector>
inline Vector read(const void* source) {
  Vector x;
  std::memcpy(&x, source, sizeof x);
  return x;
}

template <typename Vector>
inline void write(void* target, Vector x) {
  std::memcpy(target, &x, sizeof x);
}

inline Floats load(const float* source) { return read<Floats>(source); }
inline Floats load(const Float16* source) { return from_float16(read<Halves>(source)); }
inline Floats load(const Bfloat16* source) { return from_bfloat16(read<Halves>(source)); }

inline void store(float* target, Floats x) { write(target, x); }
inline void store(Float16* target, Floats x) { write(target, to_float16(x)); }
inline void store(Bfloat16* target, Floats x) { write(target, to_bfloat16(x)); }

}  // namespace
}  // namespace jinfinity
