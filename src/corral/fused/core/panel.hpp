// Batches are worked on in blocks of 64 samples, stored as [row, sample]. A block's activations then stay in
// cache through all layers, narrow layers waste no lanes, and losses are vectorised over samples.
#pragma once

#include <algorithm>
#include <memory>
#include <new>

#include "simd.hpp"

namespace corral {

constexpr size_t kBlock = 64;

inline size_t divide_up(size_t count, size_t divisor) { return (count + divisor - 1) / divisor; }
inline size_t round_up(size_t count, size_t multiple) { return divide_up(count, multiple) * multiple; }

// Floats aligned to a cache line, not initialised.
class Buffer {
 public:
  explicit Buffer(size_t size)
      : data_(static_cast<float*>(::operator new(size * sizeof(float), kAlignment))) {}
  static Buffer zeros(size_t size) {
    Buffer buffer(size);
    std::fill_n(buffer.data(), size, 0.f);
    return buffer;
  }
  float* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Release {
    void operator()(float* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<float, Release> data_;
};

// Consecutive samples within one block. They are worked on in whole vectors, whose spare lanes are padding.
struct Span {
  size_t first, count;

  size_t columns() const { return round_up(count, kLanes); }

  // Calls visit(sample) with the first sample of each vector.
  template <class Visit>
  void each_vector(Visit visit) const {
    for (size_t sample = first; sample < first + count; sample += kLanes) visit(sample);
  }
};

// A panel's rows from some sample on. strip[row] is the vector that starts at that sample.
struct Strip {
  typedef Vector __attribute__((may_alias)) Stored;
  float* data;

  float* row(size_t index) const { return data + index * kBlock; }
  Stored& operator[](size_t index) const { return *reinterpret_cast<Stored*>(row(index)); }
  Strip from_row(size_t index) const { return {row(index)}; }

  // Calls visit(offset, vector) for each vector of the first `rows`, in the order of memory. `vector` counts
  // along a row, and `offset` finds the same place in any other strip.
  template <class Visit>
  static void each_vector(size_t rows, Span span, Visit visit) {
    const size_t vectors = span.columns() / kLanes;
    for (size_t row = 0; row < rows; ++row) {
      for (size_t vector = 0; vector < vectors; ++vector) visit(row * kBlock + vector * kLanes, vector);
    }
  }

  void copy(Strip source, size_t rows, Span span) const {
    each_vector(rows, span, [=, to = data](size_t at, size_t) { store(to + at, load(source.data + at)); });
  }

  // Fills `width` rows with the span's samples, which start at sample_at(sample), and the padding with zeros.
  template <class Locate>
  void gather(size_t width, Span span, Locate sample_at) const {
    const float* samples[kBlock];
    for (size_t column = 0; column < span.count; ++column) samples[column] = sample_at(span.first + column);
    size_t column = 0;
    for (; width >= kLanes && column + kLanes <= span.count; column += kLanes) {
      for (size_t index = 0; index < width; index += kLanes) {
        const size_t first = std::min(index, width - kLanes);  // The last square overlaps the one before.
        transpose([&](size_t lane) { return samples[column + lane] + first; }, row(first) + column, kBlock);
      }
    }
    // Row by row, so that the samples' misses of the cache overlap.
    for (size_t index = 0; index < width && column < span.columns(); ++index) {
      float* to = row(index);
      for (size_t own = column; own < span.count; ++own) to[own] = samples[own][index];
      for (size_t own = span.count; own < span.columns(); ++own) to[own] = 0.f;
    }
  }

  // The same from a table [samples, width].
  void gather(size_t width, Span span, const float* table) const {
    gather(width, span, [=](size_t sample) { return table + sample * width; });
  }
};

// `rows` numbers for each of `samples` samples. Samples beyond those take the places of earlier ones.
class Panel {
 public:
  Panel(size_t rows, size_t samples)
      : rows_(rows), samples_(samples), blocks_(blocks_for(samples)), buffer_(blocks_ * rows * kBlock) {}

  Strip at(size_t sample) const {
    const size_t block = sample / kBlock & (blocks_ - 1);
    return {buffer_.data() + block * rows_ * kBlock + sample % kBlock};
  }

  void clear() const { std::fill_n(buffer_.data(), round_up(samples_, kBlock) * rows_, 0.f); }

  // Over a row's first samples, in an order that does not depend on which threads wrote them.
  float sum(size_t row, size_t samples) const {
    Vector total{};
    for (size_t sample = 0; sample < samples; sample += kLanes) total += at(sample)[row];
    return corral::sum(total);
  }

 private:
  // A power of two, so that `at` needs no division.
  static size_t blocks_for(size_t samples) {
    size_t blocks = 1;
    while (blocks * kBlock < samples) blocks *= 2;
    return blocks;
  }

  size_t rows_, samples_, blocks_;
  Buffer buffer_;
};

}  // namespace corral
