// What follows a hidden layer's matrix product, forward and backward: normalisation and the activation.
#pragma once

#include "panel.hpp"

namespace corral {

enum class Activation { kTanh, kRelu, kElu, kSilu };

// `before` and `after` may be the same strip, except for SiLU, whose slope does not follow from its result.
inline void activate(Activation activation, Strip before, Strip after, size_t units, Span span) {
  auto apply = [=](auto function) {
    Strip::each_vector(units, span,
                       [=](size_t at, size_t) { store(after.data + at, function(load(before.data + at))); });
  };
  switch (activation) {
    case Activation::kTanh:
      return apply([](Vector x) { return quick_tanh(x); });
    case Activation::kRelu:
      return apply([](Vector x) { return Vector{} > x ? Vector{} : x; });
    case Activation::kElu:
      return apply([](Vector x) { return Vector{} > x ? exp(x) - 1.f : x; });
    case Activation::kSilu:
      return apply([](Vector x) { return x / (1.f + exp(-x)); });
  }
}

// Turns the gradient by `after` into that by `before`.
inline void through_activation(Activation activation, Strip before, Strip after, Strip gradient, size_t units,
                               Span span) {
  auto apply = [=](Strip kept, auto function) {
    Strip::each_vector(units, span, [=](size_t at, size_t) {
      store(gradient.data + at, function(load(kept.data + at), load(gradient.data + at)));
    });
  };
  switch (activation) {
    case Activation::kTanh:
      return apply(after, [](Vector y, Vector slope) { return slope * (1.f - y * y); });
    case Activation::kRelu:
      return apply(after, [](Vector y, Vector slope) { return y > 0.f ? slope : Vector{}; });
    case Activation::kElu:
      return apply(after, [](Vector y, Vector slope) { return y > 0.f ? slope : slope * (y + 1.f); });
    case Activation::kSilu:
      return apply(before, [](Vector x, Vector slope) {
        const Vector gate = 1.f / (1.f + exp(-x));
        return slope * gate * (1.f + x * (1.f - gate));
      });
  }
}

// One number for each sample of a span.
struct PerSample {
  Vector vectors[kBlock / kLanes] = {};

  // The mean over the units of term(offset, vector).
  template <class Term>
  static PerSample mean(size_t units, Span span, Term term) {
    PerSample result;
    if (span.columns() == kBlock) {  // With a fixed width, the sums stay in registers.
      for (size_t row = 0; row < units * kBlock; row += kBlock) {
#pragma GCC unroll 16
        for (size_t vector = 0; vector < kBlock / kLanes; ++vector) {
          result.vectors[vector] += term(row + vector * kLanes, vector);
        }
      }
    } else {
      Strip::each_vector(units, span,
                         [&](size_t at, size_t vector) { result.vectors[vector] += term(at, vector); });
    }
    for (Vector& total : result.vectors) total /= float(units);
    return result;
  }

  Vector operator[](size_t vector) const { return vectors[vector]; }
};

// Layer normalisation (Ba et al. 2016) with no gain or shift, in place. The row after the units gets the
// factor that each sample was scaled by.
inline void normalise(Strip values, size_t units, Span span) {
  constexpr float kEpsilon = 1e-5f;
  float *data = values.data, *factors = values.row(units);
  const PerSample mean = PerSample::mean(units, span, [=](size_t at, size_t) { return load(data + at); });
  const PerSample variance = PerSample::mean(units, span, [&](size_t at, size_t vector) {
    const Vector centred = load(data + at) - mean[vector];
    return centred * centred;
  });
  Strip::each_vector(1, span, [&](size_t at, size_t vector) {
    store(factors + at, 1.f / sqrt(variance[vector] + kEpsilon));
  });
  Strip::each_vector(units, span, [=](size_t at, size_t vector) {
    store(data + at, (load(data + at) - mean[vector]) * load(factors + vector * kLanes));
  });
}

// Turns the gradient by the results of `normalise` into that by its inputs.
inline void through_normalisation(Strip normalised, Strip gradient, size_t units, Span span) {
  const float *results = normalised.data, *factors = normalised.row(units);
  float* slopes = gradient.data;
  const PerSample shift = PerSample::mean(units, span, [=](size_t at, size_t) { return load(slopes + at); });
  const PerSample stretch =
      PerSample::mean(units, span, [=](size_t at, size_t) { return load(slopes + at) * load(results + at); });
  Strip::each_vector(units, span, [=](size_t at, size_t vector) {
    const Vector slope = load(slopes + at) - shift[vector] - stretch[vector] * load(results + at);
    store(slopes + at, slope * load(factors + vector * kLanes));
  });
}

}  // namespace corral
