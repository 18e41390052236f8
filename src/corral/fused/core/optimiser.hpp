// The members' parameters, and what changes them: Adam, as in corral/learning/optimisers.py, and targets.
#pragma once

#include "simd.hpp"

namespace corral {

// Parameters with Adam's averages.
struct Trainable {
  float *parameters, *first_moments, *second_moments;

  Trainable from(size_t offset) const {
    return {parameters + offset, first_moments + offset, second_moments + offset};
  }
};

struct Population {
  size_t members, size;  // `size` parameters each.
  Trainable all;         // [members, size]

  Trainable operator[](size_t member) const { return all.from(member * size); }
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

// One step of Adam (Kingma and Ba 2015).
class Adam {
 public:
  // `step` counts from 1.
  Adam(int64_t step, float learning_rate, float epsilon, float gradient_scale = 1.f)
      : scale_(gradient_scale) {
    const double root = std::sqrt(1 - std::pow(0.999, step));
    rate_ = learning_rate * root / (1 - std::pow(0.9, step));
    floor_ = epsilon * root;
  }

  // Updates `count` parameters, and clears their gradient for the next step.
  void apply(Trainable trainable, size_t count, float* __restrict gradient) const {
    float* __restrict parameters = trainable.parameters;
    float* __restrict first = trainable.first_moments;
    float* __restrict second = trainable.second_moments;
    const float rate = rate_, floor = floor_, scale = scale_;
    for (size_t index = 0; index < count; ++index) {
      const float slope = gradient[index] * scale;
      gradient[index] = 0.f;
      first[index] += 0.1f * (slope - first[index]);
      second[index] += 0.001f * (slope * slope - second[index]);
      parameters[index] -= rate * first[index] / (std::sqrt(second[index]) + floor);
    }
  }

 private:
  float scale_, rate_, floor_;
};

// Moves a target network's parameters a share of the way to those of the network.
inline void follow(float* __restrict target, const float* __restrict source, size_t count, float share) {
  for (size_t index = 0; index < count; ++index) target[index] += share * (source[index] - target[index]);
}

}  // namespace corral
