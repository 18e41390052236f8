// Batches are worked on in blocks of 64 samples, stored as [feature, sample]. A block's activations then stay
// in cache through all layers, narrow layers waste no lanes, and losses are vectorised over samples.
#pragma once

#include <algorithm>
#include <memory>
#include <new>

#include "simd.hpp"

namespace corral {

constexpr size_t kBlock = 64;

inline size_t round_up(size_t count, size_t multiple) { return (count + multiple - 1) / multiple * multiple; }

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

// [rows, kBlock]. Only the columns up to the block's size, rounded up to whole vectors, are in use.
class Panel {
 public:
  explicit Panel(size_t rows) : buffer_(rows * kBlock) {}
  float* row(size_t index) const { return buffer_.data() + index * kBlock; }
  Vector get(size_t index, size_t column) const { return load(row(index) + column); }
  void set(size_t index, size_t column, Vector value) const { store(row(index) + column, value); }

  // Fills rows from first_row on with `count` samples of `width` floats, and the padding with zeros.
  template <class Locate>
  void gather(size_t first_row, size_t width, size_t count, Locate sample_at) const {
    for (size_t column = 0; column < count; ++column) {
      const float* sample = sample_at(column);
      for (size_t index = 0; index < width; ++index) row(first_row + index)[column] = sample[index];
    }
    for (size_t column = count; column < round_up(count, kLanes); ++column) {
      for (size_t index = 0; index < width; ++index) row(first_row + index)[column] = 0.f;
    }
  }

  // The same for samples that follow one another.
  void gather(size_t first_row, size_t width, size_t count, const float* samples) const {
    gather(first_row, width, count, [=](size_t column) { return samples + column * width; });
  }

 private:
  Buffer buffer_;
};

}  // namespace corral
