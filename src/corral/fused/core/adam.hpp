// Adam (Kingma and Ba 2015), as in corral/learning/optimisers.py.
#pragma once

#include <cmath>

#include "simd.hpp"

namespace corral {

// One member's parameters and their moments.
struct Trainable {
  float *parameters, *first_moments, *second_moments;
  int64_t* steps;
};

inline float sum_of_squares(const float* values, size_t count) {
  Vector totals[4] = {};
  size_t index = 0;
  for (; index + 4 * kLanes <= count; index += 4 * kLanes) {
    for (size_t part = 0; part < 4; ++part) {
      const Vector value = load(values + index + part * kLanes);
      totals[part] += value * value;
    }
  }
  float total = sum(totals[0] + totals[1] + totals[2] + totals[3]);
  for (; index < count; ++index) total += values[index] * values[index];
  return total;
}

struct Adam {
  int64_t step;  // Counted from 1.
  float learning_rate, epsilon, gradient_scale = 1.f;

  // Updates `count` parameters from `offset` on, and clears their gradient for the next step.
  void apply(const Trainable& member, size_t offset, size_t count, float* __restrict gradient) const {
    float* __restrict parameters = member.parameters + offset;
    float* __restrict first = member.first_moments + offset;
    float* __restrict second = member.second_moments + offset;
    const double root = std::sqrt(1 - std::pow(0.999, step));
    const float rate = learning_rate * root / (1 - std::pow(0.9, step));
    const float floor = epsilon * root, scale = gradient_scale;
    for (size_t index = 0; index < count; ++index) {
      const float slope = gradient[index] * scale;
      gradient[index] = 0.f;
      first[index] += 0.1f * (slope - first[index]);
      second[index] += 0.001f * (slope * slope - second[index]);
      parameters[index] -= rate * first[index] / (std::sqrt(second[index]) + floor);
    }
  }
};

}  // namespace corral
