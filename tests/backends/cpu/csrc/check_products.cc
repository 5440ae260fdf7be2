// Tests the product alone, on small integers, whose sums are exact in any order and any dtype.
#include "stored.h"

namespace jseq {
namespace {

Floats Integers(Index size) {
  Floats values(size);
  for (float& value : values) value = Between(-9, 9);
  return values;
}

}  // namespace

void CheckRandomProduct(const Routines& routines) {
  const bool dots = routines.has_dots, is_tall = Chance(4), is_wide = !is_tall && Chance(10);
  const Dtype dtype = dots ? Dtype::kBfloat16 : SomeDtype();
  const Index rows = is_tall ? Between(190, 210) : Between(1, 20);
  const Index depth = Between(1, is_tall ? 8 : !is_wide && Chance(20) ? 300 : 40) * (dots ? 2 : 1);
  Selection source{{}, 0, {}, static_cast<int>(Between(1, 4))};
  std::vector<Index> selected;
  for (int n = 0; n < source.count; ++n) {
    source.row_stride += Between(0, 20);
    source.ranges[n] = {source.row_stride, Between(1, is_wide ? 700 : 70)};
    for (Index j = 0; j < source.ranges[n].count; ++j) selected.push_back(source.row_stride++);
  }
  if (Chance(30)) source.row_stride = RoundUp(source.row_stride, kStrip);
  const Index columns = selected.size();
  const Floats a = Integers(rows * depth), b = Integers(depth * source.row_stride);
  const Floats bias = Integers(columns);
  Stored left(a, dots ? dtype : Dtype::kFloat32), right(b, dtype);
  source.matrix = right.weight();

  Product product{rows,    depth,
                  columns, {static_cast<float*>(left.data()), dots ? depth / 2 : depth},
                  nullptr, {}};
  product.source = &source;
  product.source_in_cache = Chance(20);
  product.keep = Chance(40);
  product.dots = dots;
  product.packed_as = dots || (product.keep && Chance(50)) ? dtype : Dtype::kFloat32;
  Stored packed(product.keep ? Floats(depth * RoundUp(columns, kStrip), NAN) : Floats(),
                product.packed_as);
  Floats scratch(kScratchSize, NAN);
  product.b = product.keep ? packed.data() : scratch.data();

  Floats exact(rows * columns);
  for (Index i = 0; i < rows; ++i)
    for (Index k = 0; k < depth; ++k)
      for (Index j = 0; j < columns; ++j)
        exact[i * columns + j] += a[i * depth + k] * b[k * source.row_stride + selected[j]];

  for (int pass = 0; pass <= product.keep; ++pass, product.source = nullptr) {
    product.accumulate = Chance(40);
    product.bias = Chance(50) ? bias.data() : nullptr;
    product.backwards = Chance(50);
    Floats c = product.accumulate ? Integers(exact.size()) : Floats(exact.size(), NAN),
           expected = exact;
    for (size_t n = 0; n < c.size(); ++n) {
      expected[n] += product.accumulate ? c[n] : product.bias ? bias[n % columns] : 0;
    }
    product.c = {c.data(), columns};
    routines.multiply(product);
    Require(c == expected, pass ? "a product by kept weights" : "a product");
  }
}

void CheckNarrowing(const Routines& routines) {
  current_case = std::string(routines.isa) + ", narrowing";
  Floats values = {0.f, -0.f, NAN, INFINITY, -INFINITY, 65504, 65519, 65520, 3.4e38f, -3.39e38f};
  // With twelve bits, many lie halfway between two neighbours.
  while (values.size() < 3000)
    values.push_back(std::ldexp(static_cast<float>(Between(-4095, 4095)), Between(-40, 8)));
  for (const Dtype dtype : {Dtype::kBfloat16, Dtype::kFloat16}) {
    // Bochs's own instruction rounds a tie away from zero, where a CPU's rounds it to even.
    if (dtype == Dtype::kFloat16 && std::getenv("UNDER_BOCHS")) continue;
    for (const Index run : {1, 31, 3000}) {  // so that each width takes each kind of value
      Stored narrow(Floats(values.size()), dtype);
      for (Index first = 0; first < Index(values.size()); first += run) {
        routines.narrow(&values[first], std::min<Index>(run, values.size() - first), dtype,
                        static_cast<uint16_t*>(narrow.data()) + first);
      }
      const Floats got = narrow.Values();
      for (size_t n = 0; n < values.size(); ++n) {
        const float expected = Rounded(values[n], dtype);
        Require(std::isnan(expected) ? std::isnan(got[n]) : got[n] == expected, "a rounded value");
      }
    }
  }
}

}  // namespace jseq
