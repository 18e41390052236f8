// How a critic's outputs become a value, as in corral/policy/torch/values.py. Each function works on one
// vector of samples.
#pragma once

#include "policy_heads.hpp"

namespace corral {

// What a critic should say: shift + discount * the return after the next observation.
struct Backup {
  Vector shift, discount;
  Vector weight;  // Of the sample in the loss.
};

// One output is the value itself. More are the logits of a distribution of returns over evenly spaced atoms
// (Bellemare et al. 2017).
struct ValueHead {
  size_t atoms = 1;
  float lowest = 0, highest = 0;

  // Returns the value, and turns logits into probabilities.
  Vector value(Strip outputs) const {
    if (atoms == 1) return outputs[0];
    const Vector largest = largest_of(outputs, atoms);
    Vector normaliser{}, mean{};
    for (size_t atom = 0; atom < atoms; ++atom) normaliser += outputs[atom] = exp(outputs[atom] - largest);
    const Vector factor = 1.f / normaliser;
    for (size_t atom = 0; atom < atoms; ++atom) mean += (outputs[atom] *= factor) * place(atom);
    return mean;
  }

  // The derivative of the value by the outputs, from what `value` left and returned.
  void differentiate_value(Strip outputs, Vector value, Strip gradient) const {
    if (atoms == 1) return void(gradient[0] = splat(1.f));
    for (size_t atom = 0; atom < atoms; ++atom) gradient[atom] = outputs[atom] * (place(atom) - value);
  }

  // Returns half the squared error, or the cross-entropy, and writes the gradient of that times the weight.
  // next(atom) is what `value` left of the next observation's outputs. This spoils `outputs`.
  template <class Next>
  Vector loss(Strip outputs, const Backup& backup, Next next, Strip gradient) const {
    if (atoms == 1) {
      const Vector error = outputs[0] - (backup.shift + backup.discount * next(0));
      gradient[0] = backup.weight * error;
      return 0.5f * error * error;
    }
    const Strip target = gradient;
    project(backup, next, target);
    const Vector largest = largest_of(outputs, atoms);
    Vector normaliser{}, agreement{};
    for (size_t atom = 0; atom < atoms; ++atom) {
      const Vector logit = outputs[atom] - largest;
      agreement += target[atom] * logit;
      normaliser += outputs[atom] = exp(logit);
    }
    const Vector factor = 1.f / normaliser;
    for (size_t atom = 0; atom < atoms; ++atom) {
      gradient[atom] = backup.weight * (outputs[atom] * factor - target[atom]);
    }
    return log(normaliser) - agreement;
  }

  float spacing() const { return (highest - lowest) / float(atoms - 1); }
  float place(size_t atom) const { return lowest + float(atom) * spacing(); }

  // Each atom's probability moves with the backup, and is then divided between the two atoms beside it.
  template <class Next>
  void project(const Backup& backup, Next next, Strip target) const {
    const Vector start = (backup.shift + backup.discount * lowest - lowest) / spacing();
    const float last = float(atoms - 1);
    for (size_t atom = 0; atom < atoms; ++atom) target[atom] = Vector{};
    for (size_t atom = 0; atom < atoms; ++atom) {
      const Vector position = clamp(start + backup.discount * float(atom), 0.f, last);
      const Vector is_number = position > 0.f ? position : Vector{};  // A NaN must not become an index.
      const Integers below = __builtin_convertvector(clamp(is_number, 0.f, last - 1.f), Integers);
      const Vector share = next(atom);
      const Vector upper = share * (position - __builtin_convertvector(below, Vector)), lower = share - upper;
      for (size_t lane = 0; lane < kLanes; ++lane) {
        target.row(below[lane])[lane] += lower[lane];
        target.row(below[lane] + 1)[lane] += upper[lane];
      }
    }
  }
};

}  // namespace corral
