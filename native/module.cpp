// The Python bindings. jinfinity/_native.pyi documents them.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <cstring>
#include <stdexcept>

#include "dispatch.h"
#include "operand.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace jinfinity {
namespace {

const std::initializer_list<Dtype> kSingle = {Dtype::float32};
const std::initializer_list<Dtype> kBfloat16 = {Dtype::bfloat16};
const std::initializer_list<Dtype> kHalf = {Dtype::float16, Dtype::bfloat16};
const std::initializer_list<Dtype> kAny = {Dtype::float32, Dtype::float16, Dtype::bfloat16};

const Kernels& find_kernels(const std::optional<std::string>& name) {
  std::string known;
  for (const InstructionSet& set : instruction_sets()) {
    if (!name || set.name == *name) return set.kernels;
    known += (known.empty() ? "" : ", ") + set.name;
  }
  throw std::invalid_argument("instruction_set is '" + *name + "', but this CPU has " + known);
}

void check_threads(int threads) {
  if (threads < 0) {
    throw std::invalid_argument("threads must be 0 or more, not " + std::to_string(threads));
  }
}

void check_size(const Operand& operand, std::size_t size) {
  if (operand.size() != size) {
    throw std::invalid_argument(operand.name() + " must have " + std::to_string(size) +
                                " elements, not " + std::to_string(operand.size()));
  }
}

// Operands of one elementwise pass have one length and separate memory.
void check_elementwise(std::initializer_list<const Operand*> operands) {
  for (auto current = operands.begin(); current != operands.end(); ++current) {
    check_size(**current, (*operands.begin())->size());
    for (auto earlier = operands.begin(); earlier != current; ++earlier) {
      if ((*current)->overlaps(**earlier)) {
        throw std::invalid_argument((*current)->name() + " overlaps " + (*earlier)->name());
      }
    }
  }
}

Coefficients read_coefficients(nb::handle array) {
  const Operand operand("coefficients", array, Access::read, kSingle);
  check_size(operand, sizeof(Coefficients) / sizeof(float));
  Coefficients coefficients;
  std::memcpy(&coefficients, operand.data(), sizeof coefficients);
  return coefficients;
}

void py_adamw(nb::handle weights, nb::handle first, nb::handle second, nb::handle gradient,
              nb::handle coefficients, nb::handle copy, int threads,
              const std::optional<std::string>& instruction_set) {
  const Kernels& kernels = find_kernels(instruction_set);
  check_threads(threads);
  const Operand w("weights", weights, Access::write, kSingle);
  const Operand m("first", first, Access::write, kSingle);
  const Operand v("second", second, Access::write, kSingle);
  const Operand g("gradient", gradient, Access::read, kAny);
  check_elementwise({&w, &m, &v, &g});

  std::optional<Operand> rounded;
  if (!copy.is_none()) {
    rounded.emplace("copy", copy, Access::write, kHalf);
    check_elementwise({&w, &m, &v, &*rounded});
    // An element is read before it is written, so the copy may take the gradient's exact place.
    const bool replaces_gradient = rounded->data() == g.data() && rounded->bytes() == g.bytes();
    if (!replaces_gradient) check_elementwise({&g, &*rounded});
  }

  const Update update{static_cast<float*>(w.data()),
                      static_cast<float*>(m.data()),
                      static_cast<float*>(v.data()),
                      g.data(),
                      g.dtype(),
                      rounded ? rounded->data() : nullptr,
                      rounded ? rounded->dtype() : Dtype::bfloat16,
                      read_coefficients(coefficients)};
  const nb::gil_scoped_release unlocked;
  adamw(kernels, update, w.size(), threads);
}

using Sizes = std::vector<std::uint64_t>;

// A box's axes, innermost first. Those along which its indices in the leaf run on are joined.
std::vector<Axis> join_axes(const Sizes& shape, const Sizes& extents) {
  std::vector<Axis> axes = {{1, 1}};
  std::uint64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    if (axes.back().extent * axes.back().stride == stride) {
      axes.back().extent *= extents[axis];
    } else {
      axes.push_back({extents[axis], stride});
    }
  }
  return axes;
}

Planes planes(const Operand& high, const Operand& low) {
  return {static_cast<Bfloat16*>(high.data()), static_cast<std::int8_t*>(low.data())};
}

void py_compact_adamw(nb::handle high, nb::handle low, nb::handle first, nb::handle second,
                      nb::handle gradient, nb::handle coefficients, std::uint32_t step,
                      std::uint32_t leaf, const Sizes& shape, const Sizes& corner,
                      const Sizes& extents, int threads,
                      const std::optional<std::string>& instruction_set) {
  const Kernels& kernels = find_kernels(instruction_set);
  check_threads(threads);
  const Operand h("high", high, Access::write, kBfloat16);
  const Operand l("low", low, Access::write, {Dtype::int8});
  const Operand m("first", first, Access::write, kBfloat16);
  const Operand v("second", second, Access::write, kBfloat16);
  const Operand g("gradient", gradient, Access::read, kAny);
  check_elementwise({&h, &l, &m, &v, &g});

  if (corner.size() != shape.size() || extents.size() != shape.size()) {
    throw std::invalid_argument("shape, corner and extents must have the same number of axes");
  }
  std::uint64_t size = 1, index = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    size *= extents[axis];
    index = index * shape[axis] + corner[axis];
  }
  check_size(h, size);
  const std::vector<Axis> axes = join_axes(shape, extents);

  const CompactUpdate update{planes(h, l),
                             static_cast<Bfloat16*>(m.data()),
                             static_cast<Bfloat16*>(v.data()),
                             g.data(),
                             g.dtype(),
                             read_coefficients(coefficients),
                             {step, leaf, index, axes.data(), axes.size()}};
  const nb::gil_scoped_release unlocked;
  compact_adamw(kernels, update, size, threads);
}

void py_encode(nb::handle high, nb::handle low, nb::handle weights, int threads,
               const std::optional<std::string>& instruction_set) {
  const Kernels& kernels = find_kernels(instruction_set);
  check_threads(threads);
  const Operand h("high", high, Access::write, kBfloat16);
  const Operand l("low", low, Access::write, {Dtype::int8});
  const Operand w("weights", weights, Access::read, kAny);
  check_elementwise({&h, &l, &w});

  const nb::gil_scoped_release unlocked;
  encode(kernels, planes(h, l), w.data(), w.dtype(), w.size(), threads);
}

void py_decode(nb::handle weights, nb::handle high, nb::handle low, int threads,
               const std::optional<std::string>& instruction_set) {
  const Kernels& kernels = find_kernels(instruction_set);
  check_threads(threads);
  const Operand w("weights", weights, Access::write, kSingle);
  const Operand h("high", high, Access::read, kBfloat16);
  const Operand l("low", low, Access::read, {Dtype::int8});
  check_elementwise({&w, &h, &l});

  const nb::gil_scoped_release unlocked;
  decode(kernels, static_cast<float*>(w.data()), planes(h, l), w.size(), threads);
}

std::pair<double, bool> py_sum_of_squares(nb::handle values, int threads,
                                          const std::optional<std::string>& instruction_set) {
  const Kernels& kernels = find_kernels(instruction_set);
  check_threads(threads);
  const Operand operand("values", values, Access::read, kAny);

  const nb::gil_scoped_release unlocked;
  const double sum =
      sum_of_squares(kernels, operand.data(), operand.dtype(), operand.size(), threads);
  // Squares of finite floats cannot overflow a double, so only an infinity or a NaN shows here.
  return {sum, std::isfinite(sum)};
}

void py_add(nb::handle target, nb::handle source, int threads,
            const std::optional<std::string>& instruction_set) {
  const Kernels& kernels = find_kernels(instruction_set);
  check_threads(threads);
  const Operand sums("target", target, Access::write, kAny);
  const Operand terms("source", source, Access::read, {sums.dtype()});
  check_elementwise({&sums, &terms});

  const nb::gil_scoped_release unlocked;
  add(kernels, sums.data(), terms.data(), sums.dtype(), sums.size(), threads);
}

void py_project(nb::handle result, nb::handle x, nb::handle matrix, std::size_t inputs,
                bool is_transposed, int threads,
                const std::optional<std::string>& instruction_set) {
  const Kernels& kernels = find_kernels(instruction_set);
  check_threads(threads);
  const Operand to("result", result, Access::write, kSingle);
  const Operand from("x", x, Access::read, kSingle);
  const Operand weights("matrix", matrix, Access::read, kAny);
  if (inputs == 0) throw std::invalid_argument("inputs must be 1 or more");
  const std::size_t rows = from.size() / inputs, outputs = weights.size() / inputs;
  check_size(from, rows * inputs);
  check_size(weights, outputs * inputs);
  check_size(to, rows * outputs);
  if (to.overlaps(from) || to.overlaps(weights)) {
    throw std::invalid_argument("result overlaps x or matrix");
  }

  const Product product{static_cast<float*>(to.data()),
                        static_cast<const float*>(from.data()),
                        weights.data(),
                        weights.dtype(),
                        is_transposed,
                        rows,
                        inputs,
                        outputs};
  const nb::gil_scoped_release unlocked;
  project(kernels, product, threads);
}

void py_copy(nb::handle target, nb::handle source, int threads) {
  check_threads(threads);
  const Operand to("target", target, Access::write, {Dtype::uint8});
  const Operand from("source", source, Access::read, {Dtype::uint8});
  check_elementwise({&to, &from});

  const nb::gil_scoped_release unlocked;
  copy(to.data(), from.data(), to.bytes(), threads);
}

void py_add_checksums(nb::handle sums, nb::handle pages, std::uint32_t skip,
                      std::uint32_t block_pages,
                      const std::optional<std::string>& instruction_set) {
  const Kernels& kernels = find_kernels(instruction_set);
  const Operand to("sums", sums, Access::write, {Dtype::uint32});
  const Operand from("pages", pages, Access::read, {Dtype::uint8});
  if (skip >= block_pages) throw std::invalid_argument("skip must be less than block_pages");
  const std::size_t count = from.size() / kPageBytes;
  check_size(from, count * kPageBytes);
  check_size(to, (skip + count + block_pages - 1) / block_pages);

  const nb::gil_scoped_release unlocked;
  kernels.add_checksums(static_cast<std::uint32_t*>(to.data()),
                        static_cast<const std::uint8_t*>(from.data()), count, skip, block_pages);
}

std::vector<std::string> py_instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : instruction_sets()) names.push_back(set.name);
  return names;
}

}  // namespace
}  // namespace jinfinity

NB_MODULE(_native, module) {
  module.doc() = "Host kernels for the optimizer, gradients, checksums and decoding.";
  module.def("adamw", &jinfinity::py_adamw, "weights"_a, "first"_a, "second"_a, "gradient"_a,
             "coefficients"_a, nb::kw_only(), "copy"_a = nb::none(), "threads"_a = 0,
             "instruction_set"_a = nb::none(), "Takes one AdamW step in place.");
  module.def("compact_adamw", &jinfinity::py_compact_adamw, "high"_a, "low"_a, "first"_a,
             "second"_a, "gradient"_a, "coefficients"_a, nb::kw_only(), "step"_a, "leaf"_a,
             "shape"_a, "corner"_a, "extents"_a, "threads"_a = 0, "instruction_set"_a = nb::none(),
             "Takes one AdamW step in place on compact state.");
  module.def("encode", &jinfinity::py_encode, "high"_a, "low"_a, "weights"_a, nb::kw_only(),
             "threads"_a = 0, "instruction_set"_a = nb::none(), "Rounds weights to 24 bits.");
  module.def("decode", &jinfinity::py_decode, "weights"_a, "high"_a, "low"_a, nb::kw_only(),
             "threads"_a = 0, "instruction_set"_a = nb::none(), "Widens weights of 24 bits.");
  module.def("sum_of_squares", &jinfinity::py_sum_of_squares, "values"_a, nb::kw_only(),
             "threads"_a = 0, "instruction_set"_a = nb::none(),
             "Returns the sum of squares, and whether every value is finite.");
  module.def("add", &jinfinity::py_add, "target"_a, "source"_a, nb::kw_only(), "threads"_a = 0,
             "instruction_set"_a = nb::none(), "Adds one array to another in place.");
  module.def("project", &jinfinity::py_project, "result"_a, "x"_a, "matrix"_a, nb::kw_only(),
             "inputs"_a, "is_transposed"_a = false, "threads"_a = 0,
             "instruction_set"_a = nb::none(), "Multiplies a few rows by a matrix.");
  module.def("copy", &jinfinity::py_copy, "target"_a, "source"_a, nb::kw_only(), "threads"_a = 0,
             "Copies bytes.");
  module.def("add_checksums", &jinfinity::py_add_checksums, "sums"_a, "pages"_a, "skip"_a,
             "block_pages"_a, nb::kw_only(), "instruction_set"_a = nb::none(),
             "Adds a hash of each page to the checksum of its block.");
  module.def("instruction_sets", &jinfinity::py_instruction_sets,
             "Returns the instruction sets that this CPU can run, best first.");
}
