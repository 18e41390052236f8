// A multi-layer perceptron over flat parameters: per layer, weights [inputs, outputs], then biases [outputs].
#pragma once

#include <vector>

#include "matmul.hpp"
#include "panel.hpp"

namespace corral {

enum class Activation { kTanh, kRelu, kElu, kSilu };

struct Mlp {
  std::vector<size_t> sizes;  // Input, hidden layers, output. The output has no activation.
  Activation activation;

  size_t layers() const { return sizes.size() - 1; }
  size_t inputs() const { return sizes.front(); }
  size_t outputs() const { return sizes.back(); }
  size_t widest() const { return *std::max_element(sizes.begin() + 1, sizes.end()); }
  size_t offset(size_t layer) const {
    size_t total = 0;
    for (size_t before = 0; before < layer; ++before) total += (sizes[before] + 1) * sizes[before + 1];
    return total;
  }
  size_t size() const { return offset(layers()); }
};

// One block's activations.
class Forward {
 public:
  explicit Forward(const Mlp& mlp) : mlp(mlp) {
    for (size_t size : mlp.sizes) activations.emplace_back(size);
    if (mlp.activation != Activation::kSilu) return;
    for (size_t size : mlp.sizes) slopes.emplace_back(size);
  }
  const Panel& input() const { return activations.front(); }

  const Panel& run(const float* parameters, size_t count) {
    columns = round_up(count, kLanes);
    for (size_t layer = 0; layer < mlp.layers(); ++layer) {
      const size_t inputs = mlp.sizes[layer], outputs = mlp.sizes[layer + 1];
      const float* weights = parameters + mlp.offset(layer);
      const Panel& result = activations[layer + 1];
      multiply({weights, 1, outputs, activations[layer].row(0), kBlock, result.row(0), kBlock, inputs,
                weights + inputs * outputs},
               outputs, columns);
      if (layer + 1 < mlp.layers()) activate(layer + 1);
    }
    return activations.back();
  }

  const Mlp& mlp;
  std::vector<Panel> activations;
  std::vector<Panel> slopes;  // Only SiLU's, which unlike the others' do not follow from its result.
  size_t columns = 0;

  // Calls visit(offset) for each vector in use in the panels of a layer.
  template <class Visit>
  void each_vector(size_t layer, Visit visit) const {
    const size_t end = mlp.sizes[layer] * kBlock, used = columns;
    for (size_t row = 0; row < end; row += kBlock) {
      for (size_t at = row; at < row + used; at += kLanes) visit(at);
    }
  }

 private:
  void activate(size_t layer) {
    float* values = activations[layer].row(0);
    auto apply = [&](auto function) {
      each_vector(layer, [=](size_t at) { store(values + at, function(load(values + at))); });
    };
    switch (mlp.activation) {
      case Activation::kTanh:
        return apply([](Vector x) { return tanh(x); });
      case Activation::kRelu:
        return apply([](Vector x) { return Vector{} > x ? Vector{} : x; });
      case Activation::kElu:
        return apply([](Vector x) { return Vector{} > x ? exp(x) - 1.f : x; });
      case Activation::kSilu:
        return each_vector(layer, [=, slope = slopes[layer].row(0)](size_t at) {
          const Vector x = load(values + at), gate = 1.f / (1.f + exp(-x));
          store(values + at, x * gate);
          store(slope + at, gate * (1.f + x * (1.f - gate)));
        });
    }
  }
};

// Back-propagation through a `Forward`. The caller first fills `output_gradient()`, padding included.
class Backward {
 public:
  explicit Backward(const Mlp& mlp)
      : delta_(mlp.widest()),
        next_(std::max(mlp.widest(), mlp.inputs())),
        spare_(std::max(mlp.widest(), mlp.inputs())),
        // The extra vector keeps the rows of a wide layer out of each other's cache sets.
        stride_(round_up(mlp.widest(), kLanes) + kLanes),
        transposed_(kBlock * stride_) {}
  const Panel& output_gradient() const { return delta_; }

  // Adds the parameters' gradient to `gradient`.
  void to_parameters(const Forward& forward, const float* parameters, float* gradient) {
    const Panel* delta = &delta_;
    for (size_t layer = forward.mlp.layers(); layer-- > 0;) {
      add_layer_gradient(forward, layer, *delta, gradient + forward.mlp.offset(layer));
      if (layer > 0) delta = &through_layer(forward, parameters, layer, *delta, 0);
    }
  }

  // The gradient of the inputs from first_input on.
  const Panel& to_inputs(const Forward& forward, const float* parameters, size_t first_input) {
    const Panel* delta = &delta_;
    for (size_t layer = forward.mlp.layers(); layer-- > 0;) {
      delta = &through_layer(forward, parameters, layer, *delta, layer == 0 ? first_input : 0);
    }
    return *delta;
  }

 private:
  const Panel& through_layer(const Forward& forward, const float* parameters, size_t layer,
                             const Panel& delta, size_t first_input) {
    const Mlp& mlp = forward.mlp;
    const size_t rows = mlp.sizes[layer] - first_input, outputs = mlp.sizes[layer + 1],
                 columns = forward.columns;
    const float* weights = parameters + mlp.offset(layer) + first_input * outputs;
    const Panel& result = &delta == &next_ ? spare_ : next_;
    multiply({weights, outputs, 1, delta.row(0), kBlock, result.row(0), kBlock, outputs}, rows, columns);
    if (layer > 0) through_activation(forward, layer, result.row(0));
    return result;
  }

  static void through_activation(const Forward& forward, size_t layer, float* deltas) {
    auto apply = [&](const Panel& kept, auto function) {
      forward.each_vector(layer, [=, values = kept.row(0)](size_t at) {
        store(deltas + at, function(load(values + at), load(deltas + at)));
      });
    };
    const Panel& results = forward.activations[layer];
    switch (forward.mlp.activation) {
      case Activation::kTanh:
        return apply(results, [](Vector y, Vector delta) { return delta * (1.f - y * y); });
      case Activation::kRelu:
        return apply(results, [](Vector y, Vector delta) { return y > 0.f ? delta : Vector{}; });
      case Activation::kElu:
        return apply(results, [](Vector y, Vector delta) { return y > 0.f ? delta : delta * (y + 1.f); });
      case Activation::kSilu:
        return apply(forward.slopes[layer], [](Vector slope, Vector delta) { return delta * slope; });
    }
  }

  void add_layer_gradient(const Forward& forward, size_t layer, const Panel& delta, float* gradient) {
    const size_t inputs = forward.mlp.sizes[layer], outputs = forward.mlp.sizes[layer + 1];
    const size_t columns = forward.columns, whole = outputs / kLanes * kLanes, stride = stride_;
    const float *input = forward.activations[layer].row(0), *slopes = delta.row(0);
    float *bias_gradient = gradient + inputs * outputs, *transposed = transposed_.data();

    // Outputs that fill whole vectors: a matrix product with the transposed deltas.
    for (size_t output = 0; output < whole; output += kLanes) {
      for (size_t column = 0; column < columns; column += kLanes) {
        transpose(slopes + output * kBlock + column, kBlock, transposed + column * stride + output, stride);
      }
      Vector even{}, odd{};
      for (size_t column = 0; column < columns; column += 2) {
        even += load(transposed + column * stride + output);
        odd += load(transposed + (column + 1) * stride + output);
      }
      store(bias_gradient + output, load(bias_gradient + output) + even + odd);
    }
    multiply({input, kBlock, 1, transposed, stride, gradient, outputs, columns, nullptr, true}, inputs,
             whole);

    // The rest, which is all of a narrow head: dot products over the samples.
    for (size_t output = whole; output < outputs; ++output) {
      const float* slope = slopes + output * kBlock;
      Vector total{};
      for (size_t column = 0; column < columns; column += kLanes) total += load(slope + column);
      bias_gradient[output] += sum(total);
      for (size_t row = 0; row < inputs; ++row) {
        total = Vector{};
        for (size_t column = 0; column < columns; column += kLanes) {
          total += load(input + row * kBlock + column) * load(slope + column);
        }
        gradient[row * outputs + output] += sum(total);
      }
    }
  }

  Panel delta_, next_, spare_;
  size_t stride_;
  Buffer transposed_;
};

}  // namespace corral
