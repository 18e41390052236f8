// What a compiled program calls: matrix products, small convolutions, and functions of one value.
// It is compiled after simd.hpp. No result depends on the number of threads.

#include <atomic>

namespace corral {
namespace {

// These keep a NaN, as torch's do.
template <class T>
inline T maximum(T a, T b) {
  return (a > b) | (a != a) ? a : b;
}

template <class T>
inline T minimum(T a, T b) {
  return (a < b) | (a != a) ? a : b;
}

// Exact at both ends.
template <class T>
inline T interpolated(T start, T end, T share) {
  return std::abs(share) < T(0.5) ? start + share * (end - start) : end - (end - start) * (1 - share);
}

template <class T>
[[gnu::always_inline]] inline T power(T base, T exponent) {
  return exponent == 1 ? base : exponent == 2 ? base * base : std::pow(base, exponent);
}

// The C library's functions take one value at a time. These have no branch, so that a loop takes a vector.
// e^x = 2^n * (1 + excess), where the excess comes from a Taylor series in x - n * log(2).
[[gnu::always_inline]] inline float nearest_exponent(float x) {
  constexpr float kRounder = 12582912.f;
  return (x * 1.44269504f + kRounder) - kRounder;
}

[[gnu::always_inline]] inline float excess(float x, float n) {
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  return r + r * r * (1.f / 2 + r * (1.f / 6 + r * tail));
}

[[gnu::always_inline]] inline float two_to(float n) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, n + (8388608.f + 127));  // The low ones are n + 127.
  return __builtin_bit_cast(float, bits << 23);
}

[[gnu::always_inline]] inline float exponential(float x) {
  x = x < -105.f ? -105.f : x;
  x = x > 89.f ? 89.f : x;
  const float n = nearest_exponent(x), half = nearest_exponent(x / 2);  // 2^n alone may be no float.
  return (1 + excess(x, n)) * two_to(half) * two_to(n - half);
}

[[gnu::always_inline]] inline float hyperbolic_tangent(float x) {
  const float twice = std::abs(x) > 10.f ? 20.f : 2 * std::abs(x), n = nearest_exponent(twice);
  const float less_one = excess(twice, n) * two_to(n) + (two_to(n) - 1);
  return std::copysign(less_one / (less_one + 2), x);
}

inline double exponential(double x) { return std::exp(x); }
inline double hyperbolic_tangent(double x) { return std::tanh(x); }

template <class T>
[[gnu::always_inline]] inline T logistic(T x) {
  return 1 / (1 + exponential(-x));
}

std::atomic<bool> failed{false};

// An index that is out of range reads the first value, and the program then raises.
inline int64_t checked(int64_t index, int64_t size) {
  if (uint64_t(index) < uint64_t(size)) return index;
  failed = true;
  return 0;
}

inline bool has_failed() { return failed.load() && failed.exchange(false); }

// Only products fuse a multiplication with an addition. Elsewhere that would make x * y - x * y other than 0.
#pragma GCC push_options
#pragma GCC optimize("fp-contract=fast")
#pragma STDC FP_CONTRACT ON

constexpr long kWidth = kLanes, kRows = kTileRows, kVectors = kTileVectors;
constexpr long kRegisters = kLanes == 16 ? 32 : 16;
constexpr long kLine = 16;                             // Floats in a cache line.
constexpr long kDepthAtOnce = 256, kRowsAtOnce = 384;  // So that the operands stay in the caches.
constexpr long kProductsForThreads = 1 << 21;

inline long least(long a, long b) { return a < b ? a : b; }
inline long pieces(long count, long size) { return (count + size - 1) / size; }

// Runs work(index) for each index below `count`, on several threads if there are enough `products` to repay
// that.
template <class Work>
inline void share_out(long count, long products, int threads, Work work) {
  if (threads == 1 || products < kProductsForThreads) {
    for (long index = 0; index < count; ++index) work(index);
    return;
  }
#pragma omp parallel for num_threads(threads)
  for (long index = 0; index < count; ++index) work(index);
}

struct Matrices {
  const float* data;
  long matrix, row, column;  // Strides.

  Matrices(const float* data, long matrix, long row, long column)
      : data(data), matrix(matrix), row(row), column(column) {}
  Matrices from(long m, long r, long c) const {
    return {data + m * matrix + r * row + c * column, matrix, row, column};
  }
};

// Copies `depth` rows of a few columns into rows of `width` values, and fills those up with zeros.
[[gnu::noinline]] void pack(Matrices b, long depth, long columns, long width, float* to) {
  const long whole = columns / kWidth * kWidth;
  long k = 0;
  for (; b.column == 1 && k < depth; ++k) {
    for (long c = 0; c < whole; c += kWidth) store(to + k * width + c, load(b.data + k * b.row + c));
  }
  for (; b.row == 1 && k + kWidth <= depth; k += kWidth) {
    for (long c = 0; c < whole; c += kWidth) {
      transpose([&](long lane) { return b.data + (c + lane) * b.column + k; }, to + k * width + c, width);
    }
  }
  for (long row = whole < width ? 0 : k; row < depth; ++row) {
    if (whole < width) store(to + row * width + whole, Vector{});
    for (long c = row < k ? whole : 0; c < columns; ++c)
      to[row * width + c] = b.data[row * b.row + c * b.column];
  }
}

// c = a * packed, or c += that, in tiles whose sums stay in registers. The last tile repeats its last row.
template <long kCount>
[[gnu::noinline]] void multiply(Matrices a, const float* packed, float* c, long stride, bool adds, long rows,
                                long depth, long columns) {
  for (long first = 0; first < rows; first += kRows) {
    Vector sums[kRows][kCount] = {};
    const float* left[kRows];
#pragma GCC unroll 8
    for (long r = 0; r < kRows; ++r) left[r] = a.data + least(first + r, rows - 1) * a.row;
    for (long k = 0; k < depth; ++k) {
      Vector right[kCount];
#pragma GCC unroll 4
      for (long v = 0; v < kCount; ++v) right[v] = load(packed + (k * kCount + v) * kWidth);
#pragma GCC unroll 8
      for (long r = 0; r < kRows; ++r) {
        const Vector factor = splat(left[r][k * a.column]);
#pragma GCC unroll 4
        for (long v = 0; v < kCount; ++v) sums[r][v] += factor * right[v];
      }
    }
#pragma GCC unroll 8
    for (long r = 0; r < kRows; ++r) {
      if (first + r >= rows) break;
      float* to = c + (first + r) * stride;
      if (kCount == 1 && columns < kWidth) {
        float values[kWidth];
        store(values, sums[r][0]);
        for (long lane = 0; lane < columns; ++lane) to[lane] = adds ? to[lane] + values[lane] : values[lane];
        continue;
      }
#pragma GCC unroll 4
      for (long v = 0; v < kCount; ++v)
        store(to + v * kWidth, adds ? load(to + v * kWidth) + sums[r][v] : sums[r][v]);
    }
  }
}

// The same for up to four columns, where a's rows and b's columns are both runs in memory. It packs nothing,
// which for few rows or few columns would cost more than the product.
[[gnu::noinline]] void multiply_runs(Matrices a, Matrices b, float* c, long stride, bool adds, long rows,
                                     long depth, long columns) {
  const long whole = depth / kWidth * kWidth;
  for (long first = 0; first < rows; first += kVectors) {
    Vector sums[kVectors][4] = {};
    const float *left[kVectors], *right[4];
#pragma GCC unroll 4
    for (long r = 0; r < kVectors; ++r) left[r] = a.data + least(first + r, rows - 1) * a.row;
#pragma GCC unroll 4
    for (long j = 0; j < 4; ++j) right[j] = b.data + least(j, columns - 1) * b.column;
    for (long k = 0; k < whole; k += kWidth) {
#pragma GCC unroll 4
      for (long j = 0; j < 4; ++j) {
#pragma GCC unroll 4
        for (long r = 0; r < kVectors; ++r) sums[r][j] += load(left[r] + k) * load(right[j] + k);
      }
    }
    Vector kept[kVectors][4];
#pragma GCC unroll 16
    for (long place = 0; place < kVectors * 4; ++place)
      kept[place / 4][place % 4] = sums[place / 4][place % 4];
    for (long r = 0; r < least(kVectors, rows - first); ++r) {
      for (long j = 0; j < columns; ++j) {
        float total = sum(kept[r][j]), &to = c[(first + r) * stride + j];
        for (long k = whole; k < depth; ++k)
          total += a.data[(first + r) * a.row + k] * b.data[j * b.column + k];
        to = adds ? to + total : total;
      }
    }
  }
}

// For each of `count` matrices: c[rows, columns] = a[rows, depth] * b[depth, columns], or c += that.
[[gnu::noinline]] void product(Matrices a, Matrices b, float* c, bool adds, long count, long rows, long depth,
                               long columns, int threads) {
  const long products = count * rows * depth * columns;
  if (a.column == 1 && b.row == 1 && depth >= kWidth && (rows <= 16 || columns <= 4)) {
    const long strips = pieces(columns, 4);
    return share_out(count * strips, products, threads, [=](long job) {
      const long matrix = job / strips, column = job % strips * 4;
      multiply_runs(a.from(matrix, 0, 0), b.from(matrix, 0, column), c + matrix * rows * columns + column,
                    columns, adds, rows, depth, least(4, columns - column));
    });
  }
  // A job is some rows of a strip of columns. Wide strips come first, and the rest is strips of one vector.
  constexpr long kWide = kVectors * kWidth;
  const long wide = columns / kWide, strips = wide + pieces(columns % kWide, kWidth);
  const long divides =
      products >= kProductsForThreads && count * strips % threads && count * strips < 4 * threads;
  const long height = least(divides ? pieces(pieces(rows, threads), kRows) * kRows : rows, kRowsAtOnce),
             bands = pieces(rows, height);
  share_out(bands * count * strips, products, threads, [=](long job) {
    const long row = job / (count * strips) * height, matrix = job / strips % count, strip = job % strips;
    const long column = strip < wide ? strip * kWide : wide * kWide + (strip - wide) * kWidth;
    const long width = strip < wide ? kWide : kWidth, used = least(width, columns - column);
    alignas(64) float packed[kDepthAtOnce * kWide];
    for (long k = 0; k < depth; k += kDepthAtOnce) {
      const long part = least(kDepthAtOnce, depth - k);
      pack(b.from(matrix, k, column), part, used, width, packed);
      (strip < wide ? multiply<kVectors> : multiply<1>)(a.from(matrix, row, k), packed,
                                                        c + (matrix * rows + row) * columns + column, columns,
                                                        adds || k, least(height, rows - row), part, used);
    }
  });
}

// A convolution with a stride of 1, of maps [images, kHigh, kWide, kIn] with taps [kDown, kIn, kAcross,
// kOut]. A vector is some output channels of one pixel. Rows are unrolled, so no product with the padding is
// made.
template <long kHigh, long kWide, long kOut, long kIn, long kDown, long kAcross, long kPadDown,
          long kPadAcross>
struct Convolution {
  static constexpr long kOutHigh = kHigh + 2 * kPadDown - kDown + 1,
                        kOutWide = kWide + 2 * kPadAcross - kAcross + 1;
  static constexpr long kImage = kHigh * kWide * kIn, kOutImage = kOutHigh * kOutWide * kOut;
  static constexpr long kTaps = kDown * kIn * kAcross * kOut, kProducts = kOutHigh * kOutWide * kTaps;

  // With the taps flipped, it gives the gradient of another convolution's input.
  template <bool kFlips>
  static void apply(const float* maps, const float* taps, const float* bias, float* out, long images,
                    int threads) {
    share_out(images, images * kProducts, threads, [=](long image) {
      for (long channel = 0; channel < kOut; channel += kWidth) {
        for (long y = 0; y < kOutHigh; ++y) {
          apply_to_row<kFlips, 0>(maps + image * kImage, taps + channel, load(bias + channel), y,
                                  out + image * kOutImage + y * kOutWide * kOut + channel);
        }
      }
    });
  }

  // The taps' gradient, as one sum for each `group` of images.
  static void weight_gradients(const float* maps, const float* slopes, float* sums, long images, long group,
                               int threads) {
    share_out(pieces(images, group), images * kProducts, threads, [=](long job) {
      long ahead = 0;
      for (long channel = 0; channel < kOut; channel += kWidth) {
        for (long down = 0; down < kDown; ++down) {
          sum_taps(maps + job * group * kImage, slopes + job * group * kOutImage + channel,
                   least(group, images - job * group), down,
                   sums + job * kTaps + down * kIn * kAcross * kOut + channel, ahead);
        }
      }
    });
  }

 private:
  // From the row's pixel kFirst on, as many at once as the registers hold.
  template <bool kFlips, long kFirst>
  [[gnu::always_inline]] static void apply_to_row(const float* image, const float* taps, Vector bias, long y,
                                                  float* out) {
    constexpr long kRoom = kRegisters - kAcross - 1, kLeft = kOutWide - kFirst;
    constexpr long kCount = kLeft / ((kLeft + kRoom - 1) / kRoom);
    Vector sums[kCount];
#pragma GCC unroll 32
    for (long x = 0; x < kCount; ++x) sums[x] = bias;
    for (long down = 0; down < kDown; ++down) {
      if (y + down < kPadDown || y + down - kPadDown >= kHigh) continue;
      const float* row = image + (y + down - kPadDown) * kWide * kIn;
      const float* own = taps + (kFlips ? kDown - 1 - down : down) * kIn * kAcross * kOut;
#pragma GCC unroll 1
      for (long input = 0; input < kIn; ++input, own += kAcross * kOut) {
        Vector weights[kAcross];
#pragma GCC unroll 8
        for (long tap = 0; tap < kAcross; ++tap)
          weights[tap] = load(own + (kFlips ? kAcross - 1 - tap : tap) * kOut);
#pragma GCC unroll 40
        for (long place = 0; place < kCount + kAcross - 1; ++place) {
          const long x = kFirst + place - kPadAcross;
          if (x < 0 || x >= kWide) continue;
          const Vector value = splat(row[x * kIn + input]);
#pragma GCC unroll 8
          for (long tap = 0; tap < kAcross; ++tap) {
            if (place >= tap && place - tap < kCount) sums[place - tap] += value * weights[tap];
          }
        }
      }
    }
#pragma GCC unroll 32
    for (long x = 0; x < kCount; ++x) store(out + (kFirst + x) * kOut, sums[x]);
    if constexpr (kCount < kLeft) apply_to_row<kFlips, kFirst + kCount>(image, taps, bias, y, out);
  }

  // For one row of the kernel, and as many input channels at once as the registers hold.
  // Meanwhile it fetches the next group of images, from `ahead` on, or that group's first pass would wait for
  // them.
  static void sum_taps(const float* maps, const float* slopes, long images, long down, float* out,
                       long& ahead) {
    constexpr long kRoom = (kRegisters - kAcross - 1) / kAcross, kPasses = (kIn + kRoom - 1) / kRoom;
    constexpr long kCount = (kIn + kPasses - 1) / kPasses;
    for (long pass = 0; pass < kPasses; ++pass) {
      const long first = least(pass * kCount, kIn - kCount);  // The last pass may overlap the one before.
      Vector sums[kCount][kAcross] = {};
      for (long image = 0; image < images; ++image) {
        for (long y = 0; y < kOutHigh; ++y) {
          if (y + down < kPadDown || y + down - kPadDown >= kHigh) continue;
          for (long line = 0; line < 2 && ahead < images * (kImage > kOutImage ? kImage : kOutImage);
               ++line, ahead += kLine) {
            __builtin_prefetch(maps + images * kImage + ahead, 0, 2);
            __builtin_prefetch(slopes + images * kOutImage + ahead, 0, 2);
          }
          add_row(sums, maps + image * kImage + (y + down - kPadDown) * kWide * kIn + first,
                  slopes + image * kOutImage + y * kOutWide * kOut);
        }
      }
#pragma GCC unroll 32
      for (long place = 0; place < kCount * kAcross; ++place) {
        store(out + (first * kAcross + place) * kOut, sums[place / kAcross][place % kAcross]);
      }
    }
  }

  template <long kCount>
  [[gnu::always_inline]] static void add_row(Vector (&sums)[kCount][kAcross], const float* row,
                                             const float* slopes) {
#pragma GCC unroll 40
    for (long x = 0; x < kWide; ++x) {
#pragma GCC unroll 32
      for (long input = 0; input < kCount; ++input) {
        const Vector value = splat(row[x * kIn + input]);
#pragma GCC unroll 8
        for (long tap = 0; tap < kAcross; ++tap) {
          const long place = x + kPadAcross - tap;
          if (place >= 0 && place < kOutWide) sums[input][tap] += value * load(slopes + place * kOut);
        }
      }
    }
  }
};

#pragma STDC FP_CONTRACT OFF
#pragma GCC pop_options

}  // namespace
}  // namespace corral
