// The one matrix product behind forward passes, input gradients and weight gradients.
// Each result sums its terms in order, so it does not depend on which other rows or columns are computed.
#pragma once

#include "simd.hpp"

namespace corral {

// c[row, column] = start + sum over k < depth of a[row, k] * b[k, column]
struct Product {
  const float* a;
  size_t a_row_stride, a_depth_stride;
  const float* b;
  size_t b_stride;
  float* c;
  size_t c_stride;
  size_t depth;
  const float* bias = nullptr;  // If given, start is bias[row].
  bool accumulate = false;      // If set, start is c[row, column]. With neither, it is 0.
};

template <size_t kRows, size_t kVectors>
inline void multiply_tile(const Product& p, size_t row, size_t column) {
  Vector sums[kRows][kVectors];
  float* c = p.c + row * p.c_stride + column;
#pragma GCC unroll 8
  for (size_t r = 0; r < kRows; ++r) {
    const Vector start = splat(p.bias ? p.bias[row + r] : 0.f);
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v)
      sums[r][v] = p.accumulate ? load(c + r * p.c_stride + v * kLanes) : start;
  }
  const float *a = p.a + row * p.a_row_stride, *b = p.b + column;
  for (size_t k = 0; k < p.depth; ++k, a += p.a_depth_stride, b += p.b_stride) {
    Vector right[kVectors];
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 8
    for (size_t r = 0; r < kRows; ++r) {
      const Vector left = splat(a[r * p.a_row_stride]);
#pragma GCC unroll 4
      for (size_t v = 0; v < kVectors; ++v) sums[r][v] += left * right[v];
    }
  }
#pragma GCC unroll 8
  for (size_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v) store(c + r * p.c_stride + v * kLanes, sums[r][v]);
  }
}

// Covers the rows with the tallest tiles that fit.
template <size_t kVectors, size_t kRows = kTileRows>
inline void multiply_strip(const Product& p, size_t row, size_t rows, size_t column) {
  for (; row + kRows <= rows; row += kRows) multiply_tile<kRows, kVectors>(p, row, column);
  if constexpr (kRows > 1) multiply_strip<kVectors, kRows - 1>(p, row, rows, column);
}

// `columns` is a multiple of kLanes.
template <size_t kVectors = kTileVectors>
inline void multiply(const Product p, size_t rows, size_t columns, size_t column = 0) {
  for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes) {
    multiply_strip<kVectors>(p, 0, rows, column);
  }
  if constexpr (kVectors > 1) multiply<kVectors - 1>(p, rows, columns, column);
}

}  // namespace corral
