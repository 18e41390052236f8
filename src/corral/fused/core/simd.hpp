// Vectors of floats for the instruction set being compiled, and the functions that networks need of them.
// Every function lets a NaN through, so that a diverged member is noticed.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

namespace corral {

using std::size_t;

// A tile of sums, plus one row of the other operand, must fit in the vector registers.
#if defined(__AVX512F__)
constexpr size_t kLanes = 16, kTileRows = 6, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr size_t kLanes = 8, kTileRows = 6, kTileVectors = 2;
#else
constexpr size_t kLanes = 4, kTileRows = 4, kTileVectors = 2;
#endif

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));
using Integers = int32_t __attribute__((vector_size(kLanes * sizeof(float))));

constexpr float kLog2 = 0.69314718f;
constexpr float kHalfLog2Pi = 0.91893853f;

inline Vector load(const float* from) {
  Vector value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void store(float* to, Vector value) { std::memcpy(to, &value, sizeof value); }

inline Vector splat(float value) { return value - Vector{}; }

inline Vector clamp(Vector x, float low, float high) {
  x = splat(low) > x ? splat(low) : x;
  return splat(high) < x ? splat(high) : x;
}

inline Vector sqrt(Vector x) {
  for (size_t lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}

inline float sum(Vector x) {
  float lanes[kLanes];
  store(lanes, x);
#pragma GCC unroll 4
  for (size_t width = kLanes / 2; width > 0; width /= 2) {
    for (size_t lane = 0; lane < width; ++lane) lanes[lane] += lanes[lane + width];
  }
  return lanes[0];
}

// e^x = 2^n * e^r with |r| <= log(2) / 2, and e^r from its Taylor series.
inline Vector exp(Vector x) {
  constexpr float kRounder = 12582912.f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits.
  x = clamp(x, -87.f, 88.f);
  const Vector shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vector r = x - n * kLog2;
  const Vector series =
      1.f + r * (1.f + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  return series * (Vector)((((Integers)shifted & 0xff) + 127) << 23 & 0x7f800000);
}

// For x >= 1: x = 2^n * m with m near 1, and log(m) = 2 * atanh((m - 1) / (m + 1)) from its series.
inline Vector log(Vector x) {
  constexpr int32_t kRootHalfBits = 0x3f3504f3;
  const Integers n = ((Integers)x - kRootHalfBits) >> 23;
  const Vector m = (Vector)((Integers)x - (n << 23));
  const Vector z = (m - 1.f) / (m + 1.f), square = z * z;
  const Vector series = 2.f + square * (2.f / 3 + square * (2.f / 5 + square * (2.f / 7)));
  return __builtin_convertvector(n, Vector) * kLog2 + z * series + x * 0.f;
}

inline Vector tanh(Vector x) { return 1.f - 2.f / (exp(x + x) + 1.f); }

// A ratio of polynomials, fitted to tanh. It is quicker, and within 4e-7 of it, but may pass 1 by that much.
inline Vector quick_tanh(Vector x) {
  x = clamp(x, -9.f, 9.f);
  const Vector s = x * x;
  const Vector odd = 1.f + s * (0.1338398f + s * (3.4989961e-3f + s * (2.0661266e-5f + s * 1.3419826e-8f)));
  const Vector even = 1.f + s * (0.467173f + s * (2.5890207e-2f + s * (3.2910387e-4f + s * 7.804731e-7f)));
  return x * odd / even;
}

// Interleaves the lanes of a and b, from lane kFirst on.
template <size_t kFirst, size_t... kIndex>
inline Vector interleave(Vector a, Vector b, std::index_sequence<kIndex...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kIndex / 2 + kIndex % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Integers{int32_t(kFirst + kIndex / 2 + kIndex % 2 * kLanes)...});
#endif
}

// Transposes the square whose kLanes rows start at row_at(row), by log2(kLanes) perfect shuffles.
template <class Locate>
inline void transpose(Locate row_at, float* to, size_t to_stride) {
  constexpr auto kAll = std::make_index_sequence<kLanes>();
  Vector rows[kLanes], mixed[kLanes];
#pragma GCC unroll 16
  for (size_t row = 0; row < kLanes; ++row) rows[row] = load(row_at(row));
#pragma GCC unroll 4
  for (size_t round = 1; round < kLanes; round *= 2) {
#pragma GCC unroll 8
    for (size_t row = 0; row < kLanes / 2; ++row) {
      mixed[2 * row] = interleave<0>(rows[row], rows[row + kLanes / 2], kAll);
      mixed[2 * row + 1] = interleave<kLanes / 2>(rows[row], rows[row + kLanes / 2], kAll);
    }
#pragma GCC unroll 16
    for (size_t row = 0; row < kLanes; ++row) rows[row] = mixed[row];
  }
#pragma GCC unroll 16
  for (size_t row = 0; row < kLanes; ++row) store(to + row * to_stride, rows[row]);
}

}  // namespace corral
