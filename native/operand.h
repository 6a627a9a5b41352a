// A checked view of an array passed from Python.

#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <initializer_list>
#include <string>

#include "kernels.h"

namespace jinfinity {

enum class Access { read, write };

// Borrows the memory of a flat, contiguous, aligned array, or raises an error that names it.
//
// This takes the buffer protocol in place of nb::ndarray, because that never converts or copies,
// and never offers an immutable array (a jax.Array, through DLPack) as writable.
class Operand {
 public:
  Operand(const char* name, nanobind::handle array, Access access,
          std::initializer_list<Dtype> dtypes);

  const std::string& name() const { return name_; }
  Dtype dtype() const { return dtype_; }
  void* data() const { return buffer_.buf; }
  std::size_t bytes() const { return buffer_.len; }
  std::size_t size() const { return buffer_.len / buffer_.itemsize; }

  bool overlaps(const Operand& other) const;

 private:
  struct Buffer : Py_buffer {
    Buffer() : Py_buffer{} {}
    Buffer(const Buffer&) = delete;
    ~Buffer() { PyBuffer_Release(this); }
  };

  std::string name_;
  Buffer buffer_;
  Dtype dtype_;
};

}  // namespace jinfinity
