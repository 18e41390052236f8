// How an actor's outputs become a distribution of actions, as in corral/policy/distributions.py. Each
// function works on one vector of samples.
#pragma once

#include <vector>

#include "panel.hpp"

namespace corral {

// What a distribution says of an action. The same two numbers also carry a loss's derivatives by them.
struct Score {
  Vector log_probability, entropy;

  Score operator+(const Score& other) const {
    return {log_probability + other.log_probability, entropy + other.entropy};
  }
};

// The outputs are means. The log standard deviations are parameters of their own.
struct GaussianHead {
  size_t width;
  const float* log_std;

  // Leaves the actions' distances from the means, in deviations, in `gradient` for `differentiate`.
  Score score(Strip outputs, Strip actions, Strip gradient) const {
    Score total{};
    for (size_t index = 0; index < width; ++index) {
      const Vector distance = (actions[index] - outputs[index]) * precision(index);
      total.log_probability -= 0.5f * distance * distance + (log_std[index] + kHalfLog2Pi);
      total.entropy += log_std[index] + kHalfLog2Pi + 0.5f;
      gradient[index] = distance;
    }
    return total;
  }

  void differentiate(const Score& slopes, Strip gradient, Strip by_log_std) const {
    for (size_t index = 0; index < width; ++index) {
      const Vector distance = gradient[index];
      gradient[index] = slopes.log_probability * distance * precision(index);
      by_log_std[index] = slopes.log_probability * (distance * distance - 1.f) + slopes.entropy;
    }
  }

  Vector precision(size_t index) const { return exp(splat(-log_std[index])); }
};

inline Vector largest_of(Strip values, size_t rows) {
  Vector largest = values[0];
  for (size_t row = 1; row < rows; ++row) largest = largest > values[row] ? largest : values[row];
  return largest;
}

// The outputs are the logits of independent choices, one choice after another.
struct CategoricalHead {
  static constexpr float kLowestLogit = -1e35f;
  const std::vector<size_t>& categories;
  Strip mask;  // A row for each logit, which is 0 where that option is illegal. No data if all are legal.

  // Leaves the log-probabilities in `gradient`, and each choice's entropy in `entropies`, for
  // `differentiate`. `exp` never gives 0, so an illegal option is left out of every sum instead. Its
  // output is overwritten.
  Score score(Strip outputs, Strip actions, Strip gradient, Strip entropies) const {
    Score total{};
    for (size_t choice = 0, first = 0; choice < categories.size(); first += categories[choice++]) {
      const Strip logits = outputs.from_row(first), log_shares = gradient.from_row(first);
      const size_t options = categories[choice];
      for (size_t option = 0; mask.data && option < options; ++option)
        logits[option] = if_legal(first + option, logits[option], splat(kLowestLogit));
      const Vector largest = largest_of(logits, options);
      Vector normaliser{}, entropy{};
      for (size_t option = 0; option < options; ++option)
        normaliser += if_legal(first + option, exp(logits[option] - largest));
      const Vector log_normaliser = log(normaliser);
      for (size_t option = 0; option < options; ++option) {
        const Vector log_share = if_legal(first + option, logits[option] - largest - log_normaliser);
        total.log_probability += actions[choice] == float(option) ? log_share : Vector{};
        entropy -= exp(log_share) * log_share;
        log_shares[option] = log_share;
      }
      entropies[choice] = entropy;
      total.entropy += entropy;
    }
    return total;
  }

  void differentiate(const Score& slopes, Strip actions, Strip gradient, Strip entropies) const {
    for (size_t choice = 0, first = 0; choice < categories.size(); first += categories[choice++]) {
      for (size_t option = 0; option < categories[choice]; ++option) {
        const Vector log_share = gradient[first + option], share = exp(log_share);
        const Vector taken = actions[choice] == float(option) ? splat(1.f) : Vector{};
        const Vector entropy_slope = -share * (log_share + entropies[choice]);
        const Vector slope = slopes.log_probability * (taken - share) + slopes.entropy * entropy_slope;
        gradient[first + option] = if_legal(first + option, slope);
      }
    }
  }

  Vector if_legal(size_t row, Vector value, Vector otherwise = Vector{}) const {
    if (!mask.data) return value;
    return mask[row] != 0.f ? value : otherwise;
  }
};

// The outputs are means, and then unbounded log standard deviations. A sample goes through tanh.
struct SquashedGaussianHead {
  static constexpr float kLogStdCentre = -1.5f, kLogStdRadius = 3.5f;
  size_t width;

  // Writes the actions that standard normal `noise` gives, and returns their log-probability.
  Vector draw(Strip outputs, Strip noise, Strip actions) const {
    Vector log_probability{};
    for (size_t index = 0; index < width; ++index) {
      const Vector log_std = kLogStdCentre + kLogStdRadius * tanh(outputs[width + index]);
      const Vector unit = noise[index], raw = outputs[index] + exp(log_std) * unit;
      const Vector size = raw < 0.f ? -raw : raw;
      const Vector log_slope = 2.f * (kLog2 - size - log(1.f + exp(-2.f * size)));  // log(1 - tanh(raw)^2)
      log_probability -= 0.5f * unit * unit + log_std + kHalfLog2Pi + log_slope;
      actions[index] = tanh(raw);
    }
    return log_probability;
  }

  // From a loss's derivatives by a draw's log-probability and, as by_action(index), by its actions.
  template <class ByAction>
  void differentiate(Strip outputs, Strip noise, Strip actions, Vector by_log_probability, ByAction by_action,
                     Strip gradient) const {
    for (size_t index = 0; index < width; ++index) {
      const Vector action = actions[index], bounded = tanh(outputs[width + index]);
      const Vector by_raw = 2.f * by_log_probability * action + by_action(index) * (1.f - action * action);
      const Vector deviation = exp(kLogStdCentre + kLogStdRadius * bounded) * noise[index];
      const Vector by_log_std = by_raw * deviation - by_log_probability;
      gradient[index] = by_raw;
      gradient[width + index] = by_log_std * kLogStdRadius * (1.f - bounded * bounded);
    }
  }
};

}  // namespace corral
