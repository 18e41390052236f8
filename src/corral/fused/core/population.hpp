// What every kernel is given about the members.
#pragma once

#include "adam.hpp"

namespace corral {

struct Population {
  size_t members, size;                                // `size` parameters each.
  float *parameters, *first_moments, *second_moments;  // [members, size]
  int64_t* steps;                                      // [members]

  Trainable operator[](size_t member) const {
    const size_t offset = member * size;
    return {parameters + offset, first_moments + offset, second_moments + offset, steps + member};
  }
};

// Writes the sums of two halves' metrics, and clears them for the next member.
template <size_t kCount>
void hand_over(float (&first)[kCount], float (&second)[kCount], float* totals) {
  for (size_t index = 0; index < kCount; ++index) {
    totals[index] = std::exchange(first[index], 0.f) + std::exchange(second[index], 0.f);
  }
}

}  // namespace corral
