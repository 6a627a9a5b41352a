// The floating-point mode that the kernels run in.

#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jinfinity {

// For its lifetime, this thread rounds to nearest, raises no traps and treats subnormals as zero.
//
// The moments of an unused embedding row decay into the subnormal range, where many CPUs are tens
// of times slower. XLA's CPU backend flushes them too.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(get()) { set(kMode); }
  ~FlushSubnormals() { set(saved_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kDenormalsAreZero = 1 << 6;
  static constexpr std::uint64_t kMode = _MM_MASK_MASK | _MM_FLUSH_ZERO_ON | kDenormalsAreZero;
  static std::uint64_t get() { return _mm_getcsr(); }
  static void set(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kMode = 1 << 24;  // FPCR.FZ
  static std::uint64_t get() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  // Standard C++ has no such switch, so other CPUs keep their subnormals.
  static constexpr std::uint64_t kMode = 0;
  static std::uint64_t get() { return 0; }
  static void set(std::uint64_t) {}
#endif

  const std::uint64_t saved_;
};

}  // namespace jinfinity
