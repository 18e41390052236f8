// The mirror loss of corral/learning/mirror_loss.py. Each odd sample is the mirror image of the one before
// it.
#pragma once

#include "policy_heads.hpp"

namespace corral {

// Output i of an image should be output sources[i] of its original, times signs[i], plus offsets[i].
struct Mirror {
  const int64_t* sources;  // Null if there is no mirror.
  const float *signs, *offsets;

  // 1 for the samples that were played, and 0 for images.
  Vector played() const {
    Vector played = splat(1.f);
    for (size_t lane = 1; lane < kLanes; lane += 2) played[lane] = 0.f;
    return played;
  }

  // Returns each sample's loss, and leaves its derivatives by the outputs in `slopes`. The first `logits`
  // outputs are read from `log_shares`, as `CategoricalHead::score` leaves them. An original is held still.
  Vector loss(const CategoricalHead& choices, Strip log_shares, Strip outputs, size_t logits, size_t width,
              Strip slopes) const {
    Vector total{};
    for (size_t row = 0; row < logits; ++row) {
      const Vector log_wanted = of_originals(log_shares[sources[row]]), wanted = exp(log_wanted);
      total += choices.if_legal(row, wanted * (log_wanted - log_shares[row]));
      slopes[row] = choices.if_legal(row, exp(log_shares[row]) - wanted);
    }
    for (size_t row = logits; row < width; ++row) {
      const Vector error = outputs[row] - (of_originals(outputs[sources[row]]) * signs[row] + offsets[row]);
      total += error * error;
      slopes[row] = 2.f * error;
    }
    return total;
  }

 private:
  static Vector of_originals(Vector values) {
    for (size_t lane = 1; lane < kLanes; lane += 2) values[lane] = values[lane - 1];
    return values;
  }
};

}  // namespace corral
