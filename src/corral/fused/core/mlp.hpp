// A multi-layer perceptron over flat parameters: per layer, weights [inputs, outputs], then biases [outputs].
#pragma once

#include <vector>

#include "layers.hpp"
#include "matmul.hpp"

namespace corral {

struct Mlp {
  std::vector<size_t> sizes;  // Input, hidden layers, output. The output has no activation.
  Activation activation;
  bool normalises_layers = false;

  size_t layers() const { return sizes.size() - 1; }
  size_t inputs() const { return sizes.front(); }
  size_t outputs() const { return sizes.back(); }
  size_t offset(size_t layer) const {
    size_t total = 0;
    for (size_t before = 0; before < layer; ++before) total += (sizes[before] + 1) * sizes[before + 1];
    return total;
  }
  size_t size() const { return offset(layers()); }
};

// The forward pass. It keeps the results of all layers for the latest `samples` samples.
class Forward {
 public:
  Forward(const Mlp& mlp, size_t samples) : mlp(mlp) {
    const bool keeps_both = mlp.normalises_layers || mlp.activation == Activation::kSilu;
    for (size_t layer = 0; layer < mlp.layers(); ++layer) {
      after_.emplace_back(mlp.sizes[layer + 1], samples);
      if (keeps_both && layer + 1 < mlp.layers()) before_.emplace_back(mlp.sizes[layer + 1] + 1, samples);
    }
  }

  // Reads the first rows of `inputs`, which may have more.
  void run(const float* parameters, const Panel& inputs, Span span) const {
    Strip input = inputs.at(span.first);
    for (size_t layer = 0; layer < mlp.layers(); ++layer) {
      const size_t depth = mlp.sizes[layer], units = mlp.sizes[layer + 1];
      const float *weights = parameters + mlp.offset(layer), *biases = weights + depth * units;
      const Strip sums = before(layer).at(span.first), results = after(layer).at(span.first);
      multiply({weights, 1, units, input.data, kBlock, sums.data, kBlock, depth, biases}, units,
               span.columns());
      if (layer + 1 == mlp.layers()) return;
      if (mlp.normalises_layers) normalise(sums, units, span);
      activate(mlp.activation, sums, results, units, span);
      input = results;
    }
  }

  // A layer's values before and after its activation. The first are kept only where `Backward` needs them.
  const Panel& before(size_t layer) const { return layer < before_.size() ? before_[layer] : after_[layer]; }
  const Panel& after(size_t layer) const { return after_[layer]; }
  const Panel& outputs() const { return after_.back(); }

  const Mlp& mlp;

 private:
  std::vector<Panel> before_, after_;
};

// Back-propagation through a `Forward`, for each sample. The caller first fills `by_outputs`, padding
// included.
class Backward {
 public:
  Backward(const Forward& forward, size_t samples) : forward_(forward), mlp_(forward.mlp) {
    for (size_t layer = 0; layer < mlp_.layers(); ++layer)
      deltas_.emplace_back(mlp_.sizes[layer + 1], samples);
  }

  const Panel& by_outputs() const { return deltas_.back(); }

  // The gradient by the results of a layer's matrix product.
  const Panel& deltas(size_t layer) const { return deltas_[layer]; }

  // Calls on_layer(layer) as soon as a layer has its deltas, while they are still in cache.
  template <class OnLayer>
  void run(const float* parameters, Span span, OnLayer on_layer) const {
    for (size_t layer = mlp_.layers(); layer-- > 0;) {
      on_layer(layer);
      if (layer > 0) through_hidden_layer(parameters, layer - 1, span);
    }
  }

  // Writes the gradient by the inputs from `first_input` on.
  void to_inputs(const float* parameters, Span span, size_t first_input, Strip result) const {
    run(parameters, span, [](size_t) {});
    through_product(parameters, 0, span, first_input, result);
  }

 private:
  void through_product(const float* parameters, size_t layer, Span span, size_t first_input,
                       Strip result) const {
    const size_t units = mlp_.sizes[layer + 1];
    const float* weights = parameters + mlp_.offset(layer) + first_input * units;
    multiply({weights, units, 1, deltas_[layer].at(span.first).data, kBlock, result.data, kBlock, units},
             mlp_.sizes[layer] - first_input, span.columns());
  }

  void through_hidden_layer(const float* parameters, size_t layer, Span span) const {
    const size_t units = mlp_.sizes[layer + 1];
    const Strip deltas = deltas_[layer].at(span.first), before = forward_.before(layer).at(span.first);
    through_product(parameters, layer + 1, span, 0, deltas);
    through_activation(mlp_.activation, before, forward_.after(layer).at(span.first), deltas, units, span);
    if (mlp_.normalises_layers) through_normalisation(before, deltas, units, span);
  }

  const Forward& forward_;
  const Mlp& mlp_;
  std::vector<Panel> deltas_;
};

}  // namespace corral
