// Tests the rounding of rows to 8 bits, and that the product of rounded rows is exact.
#include <cstring>

#include "int8_matrix.h"

namespace jseq {
namespace {

struct RoundedRow {
  Floats stored;
  RowScale scale;
  std::vector<double> values;
  bool is_coarse;

  RoundedRow(const Routines& routines, Quantizing job) : stored(QuantizedFloats(job.depth), NAN) {
    job.out = stored.data();
    is_coarse = routines.quantize(job);
    const int8_t* integers = reinterpret_cast<const int8_t*>(job.out);
    std::memcpy(&scale, integers + RoundUp(job.depth, 4), sizeof(scale));
    for (Index k = 0; k < job.depth; ++k)
      values.push_back((integers[k] + double{scale.zero}) * scale.step);
  }
};

// Of both signs, of one sign, or all at the ends of their range.
Floats SomeRow(Index depth) {
  Floats row = Random(depth, std::ldexp(1, Between(-30, 30)));
  const Index form = Between(0, 4);
  const float first = row[0];
  for (float& value : row) {
    if (form == 0) value = std::fabs(value);
    if (form == 1) value = first;
    if (form == 2) value = Chance(80) ? first : -first;
  }
  return row;
}

void CheckProduct(const Routines& routines) {
  const Index rows = Chance(4) ? Between(190, 210) : Between(1, 14);
  const Index depth = Between(1, rows < 190 && Chance(10) ? 700 : 40);
  const Index columns = Between(1, kStrip * (Chance(10) ? 20 : 5));
  const Int8Matrix b(depth, 1, columns, Chance(40));
  const Floats bias = Random(columns, 1e-12);
  Floats remainder(RoundUp(depth, kStrip), NAN), c(rows * columns, NAN);
  std::vector<RoundedRow> a;
  std::vector<const float*> table;
  for (Index i = 0; i < rows; ++i) {
    const Floats row = SomeRow(depth);
    a.emplace_back(routines, Quantizing{row.data(), b.rows.data(), depth, remainder.data(), {}});
    double largest = 0;
    for (Index k = 0; k < depth; ++k) {
      const double exact = double{row[k]} * b.rows[k];
      Require(std::fabs(a[i].values[k] - exact) <= 0.501 * a[i].scale.step, "a rounded row");
      largest = std::max(largest, std::fabs(exact));
    }
    Require(a[i].scale.step <= largest / (routines.has_int8_dots ? 125 : 62) + 1e-30, "a step");
  }
  for (const RoundedRow& row : a) table.push_back(row.stored.data());

  Product product{rows,
                  RoundUp(depth, 4),
                  columns,
                  Rows<const float>::Listed(table.data()),
                  const_cast<uint8_t*>(b.bytes.data()),
                  {c.data(), columns}};
  product.bias = bias.data();
  product.backwards = Chance(50);
  product.packed_as = Dtype::kInt8;
  product.column_scales = b.columns.data();
  product.int8_dots = routines.has_int8_dots;
  routines.multiply(product);
  for (Index at = 0; at < rows * columns; ++at) {
    const Index i = at / columns, j = at % columns;
    double exact = bias[j], size = std::fabs(exact) + a[i].scale.step;
    for (Index k = 0; k < depth; ++k) {
      const double term = a[i].values[k] * b.values[k * columns + j] / b.rows[k];
      exact += term;
      size += std::fabs(term);
    }
    Require(std::fabs(c[at] - exact) <= 2e-6 * size, "an int8 product");
  }
}

void CheckUnusualRows(const Routines& routines) {
  const Index depth = Between(5, 70);
  const Floats ones(depth, 1);
  Floats row(depth), remainder(RoundUp(depth, kStrip), NAN);
  const Quantizing job{row.data(), ones.data(), depth, remainder.data(), {}, /*may_refine=*/true};
  float& odd = row[Between(0, depth - 1)];
  odd = 1;
  Require(!RoundedRow(routines, job).is_coarse, "a one-hot row");

  for (float& value : row) value = Between(100, 200) / (Chance(50) ? 128.f : -128.f);
  Require(!RoundedRow(routines, job).is_coarse, "an even row");
  odd = 1000;
  const RoundedRow first(routines, job);
  const RoundedRow second(routines, {nullptr, nullptr, depth, remainder.data(), {}});
  Require(first.is_coarse, "a row with one large value");
  for (Index k = 0; k < depth; ++k)
    Require(std::fabs(first.values[k] + second.values[k] - row[k]) < 0.04, "a second term");

  for (const float value : {NAN, INFINITY, -INFINITY}) {
    odd = value;
    Require(std::isnan(RoundedRow(routines, job).scale.step), "a row that is not finite");
  }
}

void CheckOffsets(const Routines& routines) {
  const Index depth = Between(20, 70);
  const Int8Matrix b(depth, 1, kStrip, /*extreme=*/true);  // whose rows' scales are 1
  Floats row(depth), remainder(RoundUp(depth, kStrip), NAN), shares(kOffsets, NAN);
  Quantizing job{row.data(), b.rows.data(), depth, remainder.data(), {}};
  job.offsets = b.offsets.data();
  job.shares = shares.data();
  row[Between(1, depth - 1)] = 1;
  RoundedRow{routines, job};
  Require(shares == Floats(kOffsets, 0), "a sparse row's shares");

  for (float& value : row) value = 1000 + Between(-100, 100) / 100.f;
  row[0] = -300;
  const RoundedRow rest(routines, job);
  for (Index k = 0; k < depth; ++k) {
    const double offset = shares[0] * b.offsets[k] + shares[1] * b.offsets[depth + k];
    Require(std::fabs(rest.values[k] + offset - row[k]) < 0.02, "a row with offsets");
  }
}

}  // namespace

void CheckRandomInt8(const Routines& routines) {
  CheckProduct(routines);
  CheckUnusualRows(routines);
  CheckOffsets(routines);
}

}  // namespace jseq
